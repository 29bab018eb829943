#include "lib/protocol/lighthouse/link_survey.h"

#include <algorithm>
#include <utility>

#include "lib/protocol/common/peers.h"

namespace lightship::protocol {

LinkSurvey::LinkSurvey(uint64_t id, const std::vector<Entrant>& entrants, Time deadline,
                       std::optional<Duration> time_for_nccl)
    : id_(id), deadline_(deadline) {
  std::vector<bool> able;
  able.reserve(entrants.size());
  for (const Entrant& entrant : entrants) {
    able.push_back(std::ranges::all_of(entrant.replica->ranks, [](const RankState& rank) {
      return rank.alive && rank.tests_links;
    }));
  }
  for (uint32_t index = 0; index < entrants.size(); ++index) {
    const auto& [replica, trusted, has_state] = entrants[index];
    indices_.emplace(replica->name, index);
    Party& party = parties_.emplace_back(Party{replica->name, trusted, has_state});
    for (const uint32_t other : Neighbours(index, entrants.size())) {
      if (able[index] && able[other] && !(trusted && entrants[other].trusted)) {
        party.partners.push_back(other);
      }
    }
    for (const RankState& rank : replica->ranks) {
      party.lanes.push_back({rank.endpoint, /*awaited=*/!party.partners.empty()});
    }
    if (!party.partners.empty()) awaited_ += party.lanes.size();
    party.tries_nccl = time_for_nccl && !trusted && replica->member && replica->uses_nccl();
  }
  if (std::ranges::count(parties_, true, &Party::tries_nccl) > 1) {
    deadline_ += time_for_nccl.value_or(Duration());
  }
}

// As in v1::LinkTest. No party has two links in one turn, so a link that hangs delays no other.
uint32_t LinkSurvey::NcclTurn(uint32_t one, uint32_t other) const {
  if (!parties_[one].tries_nccl || !parties_[other].tries_nccl) return 0;
  const auto [low, high] = std::minmax(one, other);
  if (high == low + 1) return 1 + low % 2;
  return low == 0 && high + 1 == parties_.size() ? 3 : 0;
}

std::optional<uint32_t> LinkSurvey::Find(const Replica& replica, uint32_t rank) const {
  const auto found = indices_.find(replica.name);
  if (found == indices_.end()) return std::nullopt;
  const std::vector<Lane>& lanes = parties_[found->second].lanes;
  const bool same = rank < lanes.size() && lanes[rank].endpoint.incarnation() ==
                                               replica.ranks[rank].endpoint.incarnation();
  return same ? std::optional(found->second) : std::nullopt;
}

std::optional<v1::LinkTest> LinkSurvey::TestFor(const Replica& replica, uint32_t rank) const {
  const std::optional<uint32_t> index = Find(replica, rank);
  if (!index || !parties_[*index].lanes[rank].awaited) return std::nullopt;
  v1::LinkTest test;
  test.set_id(id_);
  for (const uint32_t other : parties_[*index].partners) {
    v1::LinkTest::Partner& partner = *test.add_partners();
    partner.set_name(RankName(parties_[other].name, rank));
    *partner.mutable_endpoint() = parties_[other].lanes[rank].endpoint;
    partner.set_nccl_turn(NcclTurn(*index, other));
  }
  return test;
}

// Returns the rank's entry and stops waiting for it, or returns null if it was not waited for.
LinkSurvey::Lane* LinkSurvey::TakeAwaited(RankRef rank) {
  const std::optional<uint32_t> index = Find(*rank.replica, rank.rank);
  if (!index) return nullptr;
  Lane& lane = parties_[*index].lanes[rank.rank];
  if (!std::exchange(lane.awaited, false)) return nullptr;
  --awaited_;
  return &lane;
}

void LinkSurvey::OnResult(RankRef rank, const v1::LinkResult& result) {
  if (result.test() != id_) return;
  if (Lane* lane = TakeAwaited(rank)) lane->result = result;
}

void LinkSurvey::OnDeath(RankRef rank) { TakeAwaited(rank); }

// Finds the party with the most failed links, among those that may be blamed.
std::optional<uint32_t> LinkSurvey::FindWorst(const std::vector<std::set<uint32_t>>& failed,
                                              size_t with_state) const {
  std::optional<uint32_t> worst;
  for (uint32_t index = 0; index < parties_.size(); ++index) {
    const Party& party = parties_[index];
    if (failed[index].empty() || party.trusted || (party.has_state && with_state == 1)) continue;
    if (!worst || failed[index].size() >= failed[*worst].size()) worst = index;
  }
  return worst;
}

LinkSurvey::Result LinkSurvey::Conclude(const std::map<std::string, Replica>& replicas) const {
  Result result;
  std::vector<bool> present(parties_.size());
  size_t with_state = 0;
  bool any_trusted = false;
  for (uint32_t index = 0; index < parties_.size(); ++index) {
    const Party& party = parties_[index];
    const auto entry = replicas.find(party.name);
    if (entry == replicas.end() || !entry->second.whole() || !Find(entry->second, 0)) continue;
    present[index] = true;
    result.tested.push_back(party.name);
    with_state += party.has_state ? 1 : 0;
    any_trusted = any_trusted || party.trusted;
  }

  std::vector<std::set<uint32_t>> failed(parties_.size());
  std::vector<std::string> errors(parties_.size());
  for (uint32_t index = 0; index < parties_.size(); ++index) {
    const Party& party = parties_[index];
    for (size_t lane = 0; present[index] && lane < party.lanes.size(); ++lane) {
      const std::optional<v1::LinkResult>& answer = party.lanes[lane].result;
      if (!answer) continue;
      for (const uint32_t position : answer->failed()) {
        if (position >= party.partners.size()) continue;
        const uint32_t other = party.partners[position];
        if (!present[other] || !parties_[other].lanes[lane].result) continue;
        failed[index].insert(other);
        failed[other].insert(index);
        errors[index] = errors[other] =
            RankName(party.name, lane) + " reports that " + answer->error();
      }
    }
  }

  while (const std::optional<uint32_t> worst = FindWorst(failed, with_state)) {
    std::vector<std::string> peers;
    for (const uint32_t other : std::exchange(failed[*worst], {})) {
      peers.push_back(parties_[other].name);
      failed[other].erase(*worst);
    }
    with_state -= parties_[*worst].has_state ? 1 : 0;
    result.culprits.push_back({parties_[*worst].name, base::ListOf(peers), errors[*worst]});
  }
  result.split = !any_trusted && !result.culprits.empty() &&
                 2 * result.culprits.size() >= result.tested.size();
  return result;
}

}  // namespace lightship::protocol
