#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "absl/functional/function_ref.h"
#include "lib/base/clock.h"
#include "lib/net/socket.h"

namespace lightship::collective {

inline constexpr int kAbortHungExitCode = 70;

// Deals with an abort of NCCL's that does not return. Only a new process gets rid of one, but the
// same fault may have met all the survivors, which hold the only live state. So the rank is first
// asked to leave in good order, which lets it save that state or hand it on. The process exits
// when the rank is closed, or sooner if the trainer is stuck too. Thread-safe.
class AbortWatchdog {
 public:
  // `leave` is called on the watchdog's thread, with a sentence for the log.
  AbortWatchdog(std::string name, Duration timeout, std::function<void(const std::string&)> leave)
      : name_(std::move(name)), timeout_(timeout), leave_(std::move(leave)) {}

  // Calls `abort` on this thread. `why` is what it is for.
  void Watch(absl::FunctionRef<void()> abort, const absl::Status& why);

  bool hung() const { return hung_; }

  // The trainer has come back for its next step, so the GPU still answers it.
  void NoteTrainer() { trainer_seen_ = true; }
  // Exits if an abort has hung, and from now on as soon as one does.
  void Close();

 private:
  void Guard(const net::Cancellation& over, const absl::Status& why);
  [[noreturn]] void Exit() const;

  const std::string name_;
  const Duration timeout_;
  const std::function<void(const std::string&)> leave_;
  std::atomic<bool> hung_ = false;
  std::atomic<bool> trainer_seen_ = false;
  std::atomic<bool> closed_ = false;
};

}  // namespace lightship::collective
