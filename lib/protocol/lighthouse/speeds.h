#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lib/protocol/lighthouse/job_view.h"

// Applies the rules in pace.h to a job: who is slow, what that costs, and how global_batches are
// shared under balance="speed".
namespace lightship::protocol {

// Takes the compute times from the votes on the open round, which must all be yes. It adds them to
// the contributors' paces, and an event to `events` for each that has become slow or has recovered.
void TimeRound(const JobView& job, std::vector<Event>& events);

// Whether the replica contributes to the latest epoch beside others, and is much slower than they.
bool IsSlow(const JobView& job, const Replica& replica);

// The batches that the replica has in each step of the latest epoch.
uint32_t ShareOf(const JobView& job, const Replica& replica);

// How long the other contributors wait for the slow ones in each step.
Duration WaitForSlow(const JobView& job);

// Whether the running epoch should end at a commit, so that the next can have better shares.
bool WantsNewShares(const JobView& job);

// The batches that each of `holders` is to have in a step of the next epoch. Empty, which
// means even shares, unless the job balances by speed.
std::vector<uint32_t> SharesBySpeed(const JobView& job, const std::vector<const Replica*>& holders);

// A clause for the event that starts the latest epoch. Empty if its shares are even.
std::string DescribeShares(const JobView& job);

}  // namespace lightship::protocol
