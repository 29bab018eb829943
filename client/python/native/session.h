#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "client/python/native/interpreter.h"
#include "lightship/manager.h"

namespace lightship::python {

// A Manager, and the memory of its running collectives. Used with the GIL.
class Session {
 public:
  explicit Session(const nb::dict& options);
  ~Session();

  // Raises in a forked child.
  Manager& manager();
  // `name` is "lane" or "replica".
  ProcessGroup& group(const std::string& name);
  // The serial of the attempt in progress, or 0.
  uint64_t attempt();

  // Runs a call of the Manager's that may wait for long. Ctrl-C takes the rank out of the job.
  absl::StatusOr<bool> Block(const std::function<absl::StatusOr<bool>()>& call);
  // Ends a call that Block is running, by failing the rank. Needs no GIL.
  void Interrupt();

  void Close(bool may_finish);
  void RegisterState(std::string name, nb::object save, nb::object load, StateOptions options);
  nb::object Submit(const std::string& group, const std::string& kind, nb::handle output,
                    nb::handle input, const std::string& op, std::optional<double> weight, int root,
                    bool launches, bool quantized);

 private:
  void ForgetDoneWork();

  std::unique_ptr<Manager> manager_;
  std::deque<nb::object> pending_;  // Each is a PendingWork, oldest first.
};

}  // namespace lightship::python
