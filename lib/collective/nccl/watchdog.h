#pragma once

#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/socket.h"

namespace lightship::collective {

// EX_SOFTWARE. docs/gpu.md promises it.
inline constexpr int kAbortHungExitCode = 70;

// Ends the process if this object outlives `cancellation` by `timeout`. Nothing else frees a thread
// that is stuck in NCCL or CUDA, and a rank that is restarted can be healed.
class AbortWatchdog {
 public:
  // `cancellation` must outlive it. `name` is the rank's.
  AbortWatchdog(const net::Cancellation& cancellation, Duration timeout, std::string name);
  AbortWatchdog(const AbortWatchdog&) = delete;
  AbortWatchdog& operator=(const AbortWatchdog&) = delete;
  ~AbortWatchdog();

  // An error if its thread could not start, so that it watches nothing.
  absl::Status status() const { return thread_.status(); }

 private:
  net::Cancellation stop_;
  absl::StatusOr<std::thread> thread_;
};

}  // namespace lightship::collective
