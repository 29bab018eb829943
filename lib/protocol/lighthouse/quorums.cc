#include "lib/protocol/lighthouse/quorums.h"

#include <algorithm>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "lib/protocol/common/peers.h"
#include "lib/protocol/lighthouse/heal_routes.h"
#include "lib/protocol/lighthouse/record.h"

namespace lightship::protocol {
namespace {

// Every rank that shares a message gets all of it from its sidecar.
constexpr uint32_t kMostRanksSharing = 64;

bool CanShare(const RankState& one, const RankState& other) {
  return one.shares_quorum && other.shares_quorum && one.relayed && other.relayed &&
         one.node == other.node;
}

// Copies all but the ranks, which are too many to copy and then clear.
void DescribeMember(const v1::Member& member, v1::Member& copy) {
  copy.set_replica(member.replica());
  copy.set_index(member.index());
  copy.set_donor(member.donor());
  *copy.mutable_first_batches() = member.first_batches();
  copy.set_kept(member.kept());
  copy.set_batch_offset(member.batch_offset());
  copy.set_batch_count(member.batch_count());
  copy.set_healed_until(member.healed_until());
  copy.set_keeps_replica_group(member.keeps_replica_group());
}

// A quorum with no secret and no peers in the lane. Unless it is `shared`, it is for one rank.
v1::Quorum QuorumInsideReplica(const v1::Plan& plan, const v1::Member& member, RankRange ranks,
                               bool shared, absl::FunctionRef<std::string(RankRange)> pack) {
  v1::Quorum quorum;
  *quorum.mutable_plan() = plan;
  DescribeMember(member, *quorum.mutable_member());
  if (shared) {
    quorum.set_ranks(member.ranks_size());
    quorum.set_first_rank(ranks.first);
    for (const RankRange range : WithNeighbours(ranks, member.ranks_size())) {
      v1::Peer& siblings = *quorum.add_siblings();
      siblings.set_index(range.first);
      siblings.set_addresses(pack(range));
    }
  } else {
    *quorum.mutable_member()->mutable_ranks() = member.ranks();
  }
  return quorum;
}

v1::Quorum MakeQuorum(StoredRecord record, uint32_t index, RankRange ranks, bool shared) {
  const v1::Plan& plan = record->plan();
  const v1::Member& member = MemberAt(*record, index);
  v1::Quorum quorum = QuorumInsideReplica(plan, member, ranks, shared, [&](RankRange range) {
    return record.addresses(index).Of(range);
  });
  quorum.set_secret(record->secret());
  const auto describe = [&](uint32_t other, v1::Peer& peer) {
    const v1::Member& theirs = MemberAt(*record, other);
    peer.set_index(other);
    peer.set_replica(theirs.replica());
    if (shared) return peer.set_addresses(record.addresses(other).Of(ranks));
    peer.set_address(theirs.ranks(static_cast<int>(ranks.first)).address());
  };
  for (const uint32_t i : Neighbours(index, plan.members())) describe(i, *quorum.add_lane());
  const uint32_t first_joiner = HoldersAfter(plan, 0);
  if (index >= first_joiner) {
    describe(PassedOnBy(plan, index).value_or(member.donor()), *quorum.mutable_donor());
    for (const uint32_t i : MoreDonors(plan, member)) describe(i, *quorum.add_more_donors());
    quorum.set_passes_on(PassesOn(plan, index));
    return quorum;
  }
  for (uint32_t i = first_joiner; i < plan.members(); ++i) {
    if (MemberAt(*record, i).donor() != index || PassedOnBy(plan, i)) continue;
    describe(i, *quorum.add_joiners());
  }
  return quorum;
}

}  // namespace

v1::Quorum MissedQuorumFor(const Roster::MissedEpoch& missed, RankRef rank) {
  return QuorumInsideReplica(*missed.plan, *missed.member, {rank.rank, rank.rank + 1},
                             rank.state().shares_quorum,
                             [&](RankRange range) { return PackAddresses(*missed.member, range); });
}

std::vector<Send> QuorumsFor(StoredRecord record, RanksRef to) {
  const std::vector<RankState>& states = to.replica->ranks;
  std::ranges::sort(to.ranks);
  std::vector<Send> sends;
  for (auto next = to.ranks.begin(); next != to.ranks.end();) {
    const RankState& first = states[*next];
    RankRange range{*next, *next};
    Send& send = sends.emplace_back();
    do {
      send.to.push_back(states[range.end++].session);
    } while (++next != to.ranks.end() && *next == range.end && send.to.size() < kMostRanksSharing &&
             CanShare(first, states[*next]));
    *send.message.mutable_quorum() =
        MakeQuorum(record, *to.replica->member, range, first.shares_quorum);
  }
  return sends;
}

}  // namespace lightship::protocol
