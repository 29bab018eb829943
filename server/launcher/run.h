#pragma once

#include "server/launcher/exit.h"
#include "server/launcher/options.h"

namespace lightship::launcher {

// `lightship run`: trains with a lighthouse and replicas of its own, and blocks until no process of
// theirs is left. It takes over the process's signals, children and standard output, so call it
// once, from the main thread, before any other thread starts.
RunResult Run(const RunOptions& options);

}  // namespace lightship::launcher
