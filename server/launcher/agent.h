#pragma once

#include "server/launcher/exit.h"
#include "server/launcher/meeting_link.h"
#include "server/launcher/options.h"
#include "server/launcher/placement.h"

namespace lightship::launcher {

// `lightship run --address`: runs this node's ranks of a job whose lighthouse is elsewhere, and
// blocks until none of their processes is left. Like Run, it takes over the process, so call it
// once, from the main thread, before any other thread starts. `meet` is called on another thread,
// and only if replicas span nodes.
RunResult RunAgent(const RunOptions& options, const NodePlacement& placement, const MeetCall& meet);

}  // namespace lightship::launcher
