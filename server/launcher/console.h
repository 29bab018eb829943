#pragma once

#include <poll.h>

#include <string>

#include "absl/status/status.h"
#include "server/launcher/display.h"

namespace lightship::launcher {

// Standard output, written only as fast as it is read, so that a stalled reader cannot keep the
// launcher from its signals and its replicas.
class Console {
 public:
  // The style that suits standard output: a live panel on a terminal, in colour unless NO_COLOR is
  // set.
  static DisplayStyle Style();

  // Queues `bytes`, and writes what fits without blocking. After an error it drops everything.
  absl::Status Write(const std::string& bytes);

  bool empty() const { return pending_.empty(); }
  // True if so much is queued that the caller should produce no more for now.
  bool full() const;
  // What to poll for, to learn when Write can make progress.
  pollfd Interest() const;

 private:
  std::string pending_;
  absl::Status error_;
};

}  // namespace lightship::launcher
