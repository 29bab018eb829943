#pragma once

#include <string>
#include <vector>

#include "lib/protocol/common/group.h"
#include "lib/protocol/lighthouse/job_view.h"

// Building the messages that tell ranks where their job stands. These functions change nothing. A
// Send that they return has no recipient if there is nothing to say.
namespace lightship::protocol {

// The first message to a rank that has been admitted.
Send WelcomeFor(const JobView& job, const RankState& rank);

// The answers to the ranks' latest reports: whatever those show them to be missing.
std::vector<Send> AnswersFor(const JobView& job, const RanksRef& to);

// Asks a rank for its part in the running survey, unless it has none or has answered.
Send LinkTestFor(const JobView& job, const Replica& replica, uint32_t rank);

// Stops a rank's collectives in one group. kLane stands for both of the lane's groups.
Send CancelFor(const RankState& rank, Group group, const v1::Cause& cause);

// Stops the lane collectives of all the members. Rule 2: this is no verdict, so it need not wait
// for the store.
Send CancelForMembers(const JobView& job, const v1::Cause& cause);

// Tells all the members how many rounds the latest epoch has committed, and whether it has ended.
Send VerdictForMembers(const JobView& job, StoredRecord record);

// Says what holds up the whole job, or returns an empty string while an epoch runs as it should.
std::string StallReason(const JobView& job);

}  // namespace lightship::protocol
