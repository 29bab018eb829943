#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/protocol/common/group.h"
#include "lib/protocol/lighthouse/replica.h"
#include "lightship/v1/session.pb.h"

// Reading from the ranks' reports who waits for whom.
namespace lightship::protocol {

struct RankView {
  const std::string* replica = nullptr;
  uint32_t rank = 0;
  const v1::Report* report = nullptr;
  uint32_t more = 0;  // For DescribeHoldup: this many ranks after it have the same report.
};

// Whether the rank is inside a collective that spans replicas.
bool WaitsInLane(const v1::Report& report);
// The same for any collective.
bool WaitsInCollective(const v1::Report& report);

// Returns a mismatch if two ranks of `group` voted after different collectives.
std::optional<v1::Cause> CompareVotes(const RankView& a, const RankView& b, Group group);

// Returns a mismatch if two ranks voted with different orders of their data. One may say less than
// the other, since a replica that has no batch need not reach all its datasets.
std::optional<v1::Cause> CompareDataOrders(const RankView& a, const RankView& b);

// Returns the cause if one of `ranks` waits in a collective that can no longer complete, because
// another has gone past it or has seen the group fail. The ranks must be of one group in one epoch.
std::optional<v1::Cause> FindStuck(const std::vector<RankView>& ranks, Group group);

// Says in one sentence who holds up the open round. `ranks` are all the ranks in the epoch, and
// `waited` is how long the others have been waiting.
std::string DescribeHoldup(const std::vector<RankView>& ranks, uint64_t epoch, uint64_t round,
                           uint64_t step, Duration waited);

// The members of a running round that the others are waiting for. Empty if a link holds them up.
std::vector<const Replica*> FindStragglers(const std::vector<const Replica*>& members,
                                           uint64_t epoch, uint64_t round);

}  // namespace lightship::protocol
