#include "lib/protocol/lighthouse/roster.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// Names are remembered after their processes have gone, to turn those away if they come back.
constexpr size_t kNamesRemembered = 128;

bool Filled(const RankState& rank) { return rank.endpoint.incarnation() != 0; }

}  // namespace

bool Replica::whole() const { return std::ranges::all_of(ranks, &RankState::alive); }
bool Replica::any_alive() const { return std::ranges::any_of(ranks, &RankState::alive); }

absl::StatusOr<Replica*> Roster::Entry(const std::string& name, uint32_t ranks, Time now) {
  if (Replica* known = Find(name)) return known;
  const size_t limit = std::min(kMaxReplicas, kMaxRanksPerJob / ranks);
  if (replicas_.size() >= limit + kNamesRemembered) Prune();
  if (replicas_.size() >= limit + kNamesRemembered) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the job already has the limit of ", limit, " replicas"));
  }
  Replica& replica = replicas_[name];
  replica.name = name;
  replica.ranks.assign(ranks, {.heard = now});
  return &replica;
}

Roster::Arrival Roster::Judge(const Replica& replica, uint32_t rank, const v1::Endpoint& endpoint) {
  const RankState& slot = replica.ranks[rank];
  if (slot.endpoint.incarnation() == endpoint.incarnation()) return Arrival::kFits;
  if (endpoint.birth() < std::max(replica.reputation.least_birth, slot.endpoint.birth())) {
    return Arrival::kRetired;
  }
  return Filled(slot) || replica.dismissal ? Arrival::kReplaces : Arrival::kFits;
}

void Roster::Retire(Replica& replica, uint64_t birth, Time now) {
  Replica fresh{.name = replica.name, .reputation = replica.reputation};
  for (const RankState& rank : replica.ranks) {
    fresh.reputation.least_birth =
        std::max(fresh.reputation.least_birth, std::min(rank.endpoint.birth() + 1, birth));
  }
  fresh.ranks.assign(replica.ranks.size(), {.heard = now});
  replica = std::move(fresh);
}

void Roster::Attach(const Seat& seat, SessionId session, const v1::Endpoint& endpoint, Time now) {
  RankState& rank = seat.state();
  if (!Filled(rank)) rank.endpoint = endpoint;
  rank.session = session;
  rank.alive = true;
  rank.heard = now;
  seats_[session] = seat;
}

SessionId Roster::Detach(const Seat& seat) {
  seats_.erase(seat.state().session);
  seat.state().report.reset();
  seat.state().quorum_in_flight_until = Time::min();
  seat.replica->ready = false;
  return std::exchange(seat.state().session, SessionId::kNone);
}

void Roster::MarkDead(const Seat& seat) {
  seat.state().alive = false;
  // Until a replica has been complete, its ranks share nothing, so a slot can just be given again.
  if (!std::ranges::all_of(seat.replica->ranks, Filled)) {
    seat.state() = {.heard = seat.state().heard};
    if (!seat.replica->any_alive()) seat.replica->drain = false;
  }
}

std::optional<Roster::Seat> Roster::Find(SessionId session) const {
  const auto found = seats_.find(session);
  return found == seats_.end() ? std::nullopt : std::optional(found->second);
}

Replica* Roster::Find(const std::string& name) {
  const auto found = replicas_.find(name);
  return found == replicas_.end() ? nullptr : &found->second;
}

void Roster::Prune() {
  if (replicas_.size() <= kNamesRemembered) return;
  std::vector<std::pair<Time, std::string>> gone;
  for (const auto& [name, replica] : replicas_) {
    if (!replica.member && !replica.any_alive()) gone.emplace_back(replica.ranks[0].heard, name);
  }
  if (gone.size() <= kNamesRemembered) return;
  std::ranges::sort(gone);
  gone.resize(gone.size() - kNamesRemembered);
  for (const auto& [heard, name] : gone) replicas_.erase(name);
}

}  // namespace lightship::protocol
