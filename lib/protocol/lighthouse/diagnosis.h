#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/protocol/common/group.h"
#include "lib/protocol/lighthouse/roster.h"
#include "lightship/v1/session.pb.h"

// Reading from the ranks' reports who waits for whom.
namespace lightship::protocol {

struct RankView {
  const std::string* replica = nullptr;
  uint32_t rank = 0;
  const v1::Report* report = nullptr;
};

// It has a collective running that spans replicas.
bool WaitsInLane(const v1::Report& report);

// Set if two ranks of `group` voted after different collectives.
std::optional<v1::Cause> CompareVotes(const RankView& a, const RankView& b, Group group);

// Set if one of `ranks`, which are of one group in one epoch, waits in a collective that can no
// longer complete, because another has gone past it or has seen the group fail.
std::optional<v1::Cause> FindStuck(const std::vector<RankView>& ranks, Group group);

// One sentence on who holds up round `round` of `epoch`, whose members' ranks are `ranks`. Those
// that wait have done so for `waited`.
std::string DescribeHoldup(const std::vector<RankView>& ranks, uint64_t epoch, uint64_t round,
                           uint64_t step, Duration waited);

// The members of a running round that the others are waiting for. Empty if all wait alike.
std::vector<const Replica*> FindStragglers(const std::vector<const Replica*>& members,
                                           uint64_t epoch, uint64_t round);

}  // namespace lightship::protocol
