#pragma once

#include <memory>

#include "absl/status/status.h"
#include "lib/collective/nccl/group.h"

namespace lightship::collective {

// Tries NCCL between the two ranks of `pair`, on a communicator of their own. NCCL may use another
// network than the data port does, and its errors do not say which link has failed. Both ranks must
// call it. Blocks until `deadline` or the cancellation at most, and then for the abort.
absl::Status TestNcclLink(cuda::Gpu& gpu, std::shared_ptr<net::DataPort> port, GroupSpec pair,
                          std::shared_ptr<AbortWatchdog> watchdog, Time deadline,
                          const net::Cancellation& cancellation);

}  // namespace lightship::collective
