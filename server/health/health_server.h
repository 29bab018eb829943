#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/base/clock.h"

namespace lightship::server {

// An event loop that has not ticked for this long counts as stuck.
inline constexpr std::chrono::seconds kStuckAfter{5};

// Answers grpc.health.v1.Health/Check and nothing else. It speaks plain text, since a kubelet's
// probes cannot do TLS, and has its own threads, so that it can answer for a loop that is stuck.
//
// gRPC's default health service does not fit. It repeats the last status that was set, so another
// thread would have to watch the loop, and it always adds Watch to a port that anyone may reach.
class HealthServer {
 public:
  // `last_turn` returns the time of the event loop's latest tick. It is called on any thread, until
  // the destructor returns, and must not block.
  static absl::StatusOr<std::unique_ptr<HealthServer>> Start(absl::string_view address,
                                                             std::function<Time()> last_turn);
  ~HealthServer();

  // The address listened on, with the real port.
  std::string address() const;

 private:
  struct Impl;
  explicit HealthServer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::server
