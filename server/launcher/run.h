#pragma once

#include "absl/status/status.h"
#include "server/launcher/options.h"

namespace lightship::launcher {

struct RunResult {
  absl::Status status;
  // The signal that stopped the run, or 0.
  int signal = 0;
};

// `lightship run`: trains with a lighthouse and replicas of its own, and blocks until no process of
// theirs is left. It takes over the process's signals, children and standard output, so call it
// once, from the main thread, before any other thread starts.
RunResult Run(const RunOptions& options);

}  // namespace lightship::launcher
