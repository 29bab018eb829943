#pragma once

#include <vector>

#include "lib/protocol/lighthouse/job_log.h"
#include "lib/protocol/lighthouse/roster.h"

namespace lightship::protocol {

// Tells ranks of a member of the latest epoch that they are in it. Consecutive ranks behind one
// sidecar share a message, if they offer that.
std::vector<Send> QuorumsFor(StoredRecord record, RanksRef to);

// Tells a rank of an epoch that is over, which it only goes through to stay in step.
v1::Quorum MissedQuorumFor(const Roster::MissedEpoch& missed, RankRef rank);

}  // namespace lightship::protocol
