#pragma once

#include <vector>

#include "lib/protocol/lighthouse/job_log.h"
#include "lib/protocol/lighthouse/replica.h"

namespace lightship::protocol {

// Tells ranks of a member of the latest epoch that they are in it. Consecutive ranks behind one
// sidecar share a message, if they offer that.
std::vector<Send> QuorumsFor(StoredRecord record, RanksRef to);

}  // namespace lightship::protocol
