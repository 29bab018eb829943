#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "lib/net/socket.h"

namespace lightship::launcher {

// SIGINT, SIGTERM, SIGHUP and SIGCHLD as a descriptor to poll.
class Signals {
 public:
  // Blocks these signals permanently, and SIGPIPE too. Call it before any other thread starts.
  // SIGHUP stays ignored if it was, as under nohup.
  static absl::StatusOr<Signals> Capture();

  int fd() const { return descriptor_.get(); }

  // The next signal that asks the launcher to stop, if one has come. Does not block.
  std::optional<int> NextStop();

 private:
  explicit Signals(int fd) : descriptor_(fd) {}

  net::Descriptor descriptor_;
};

}  // namespace lightship::launcher
