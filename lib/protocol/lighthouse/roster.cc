#include "lib/protocol/lighthouse/roster.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/merged_report.h"
#include "lib/protocol/lighthouse/diagnosis.h"
#include "lib/protocol/lighthouse/record.h"

namespace lightship::protocol {
namespace {

// Names are remembered after their processes have gone, to turn those away if they come back.
constexpr size_t kNamesRemembered = 128;
// A replica that asks to drain by itself has usually had SIGTERM, and will be killed in 30 s.
constexpr Duration kLongestWaitAfterSigterm = std::chrono::seconds(15);

bool Taken(const RankState& rank) {
  return rank.endpoint.incarnation() != 0 || rank.endpoint.birth() != 0;
}

bool SameProcess(const RankState& rank, const v1::Endpoint& other) {
  const v1::Endpoint& own = rank.endpoint;
  if (own.incarnation() != 0 && other.incarnation() != 0) {
    return own.incarnation() == other.incarnation();
  }
  return own.birth() != 0 && own.birth() == other.birth();
}

uint64_t EldestBirth(const Replica& replica) {
  uint64_t eldest = std::numeric_limits<uint64_t>::max();
  for (const RankState& rank : replica.ranks) {
    if (rank.endpoint.birth() != 0) eldest = std::min(eldest, rank.endpoint.birth());
  }
  return eldest;
}

// A replica that no process has joined yet.
Replica EmptyReplica(const std::string& name, size_t ranks, Time now) {
  return {.name = name, .ranks = std::vector<RankState>(ranks), .heard = std::vector(ranks, now)};
}

// Gives the rank another report, or none, and keeps its replica's counts in step.
void SetReport(Replica& replica, RankState& rank, std::shared_ptr<const v1::Report> report) {
  const auto count = [&](int change) {
    if (rank.report == nullptr) return;
    if (rank.report->has_join()) replica.asking_ranks += change;
    if (WaitsInCollective(*rank.report)) replica.waiting_ranks += change;
  };
  count(-1);
  rank.report = std::move(report);
  count(1);
}

// A rank has made progress if any of this differs from its last report.
auto ProgressKey(const v1::Report& report) {
  return std::tuple(report.epoch(), report.round(), report.parked(), report.has_join(),
                    report.lane().waiting_in(), report.gradients().waiting_in());
}

// Whether something that other ranks may be waiting for has moved since the rank's last report.
bool Moving(const RankState& last, const v1::Report& report, const OwnFigures& own) {
  const bool healing =
      last.heal_bytes != own.heal_bytes() || last.report->heal().done() != report.heal().done();
  return (healing && !report.rolling()) || last.collective_bytes != own.collective_bytes();
}

bool Matches(const v1::Selector& selector, const RankState& rank) {
  const auto& wanted = selector.incarnations();
  return rank.alive &&
         (selector.node().empty() || absl::EqualsIgnoreCase(selector.node(), rank.node)) &&
         (wanted.empty() || std::ranges::find(wanted, rank.endpoint.incarnation()) != wanted.end());
}

void Hear(RankRef rank, Time now, Duration quiet_after) {
  const Duration gap = now - std::exchange(rank.replica->heard[rank.rank], now);
  if (gap >= quiet_after) rank.replica->heard_after_gap = now;
}

}  // namespace

std::vector<Replica*> Roster::Load() {
  INVARIANT(replicas_.empty());
  last_in_use_ = last_arrival_ = leader_.now;
  std::vector<Replica*> members;
  members.reserve(record_.members_size());
  for (const v1::Member& member : record_.members()) members.push_back(AddMember(member));
  for (const v1::Member& member : record_.prepared().members()) {
    if (Find(member.replica()) == nullptr) AddMember(member);
  }
  return members;
}

Replica* Roster::AddMember(const v1::Member& member) {
  if (std::cmp_not_equal(member.ranks_size(), record_.settings().ranks_per_replica()) || full()) {
    return nullptr;
  }
  Replica& replica = Add(member.replica());
  replica.introduced = true;
  for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
    Take({&replica, rank}, member.ranks(static_cast<int>(rank)));
  }
  return &replica;
}

void Roster::Take(RankRef rank, const v1::Endpoint& endpoint) {
  Replica& replica = *rank.replica;
  RankState& state = StateOf(rank);
  const bool was_taken = Taken(state);
  state.endpoint = endpoint;
  if (!was_taken && Taken(state)) ++replica.taken_ranks;
  if (endpoint.birth() != 0)
    replica.eldest_birth = std::min(replica.eldest_birth, endpoint.birth());
}

absl::StatusOr<Replica*> Roster::Entry(const std::string& name) {
  if (Replica* known = Find(name)) return known;
  if (full()) Prune();
  if (full()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the job already has the limit of ", MostReplicas(record_.settings()), " replicas"));
  }
  return &Add(name);
}

Replica& Roster::Add(const std::string& name) {
  return replicas_[name] = EmptyReplica(name, record_.settings().ranks_per_replica(), leader_.now);
}

bool Roster::full() const {
  return replicas_.size() >= MostReplicas(record_.settings()) + kNamesRemembered;
}

Roster::Arrival Roster::Classify(const Replica& replica, uint32_t rank,
                                 const v1::Endpoint& endpoint, bool fresh) {
  INVARIANT(rank < replica.ranks.size());
  const RankState& current = replica.ranks[rank];
  if (SameProcess(current, endpoint)) return Arrival::kFits;
  if (endpoint.birth() < std::max(replica.least_birth, current.endpoint.birth())) {
    return Arrival::kRetired;
  }
  // A new process starts a drained replica afresh. One that comes back to a free rank is a sibling
  // that this leader had not heard from, and leaves with the rest.
  return Taken(current) || (fresh && replica.dismissal) ? Arrival::kReplaces : Arrival::kFits;
}

void Roster::Retire(Replica& replica, uint64_t birth) {
  INVARIANT(!replica.member);
  Replica fresh = EmptyReplica(replica.name, replica.ranks.size(), leader_.now);
  fresh.least_birth = replica.least_birth;
  fresh.reputation = replica.reputation;
  for (const RankState& rank : replica.ranks) {
    INVARIANT(rank.session == SessionId::kNone);
    fresh.least_birth = std::max(fresh.least_birth, std::min(rank.endpoint.birth() + 1, birth));
  }
  replica = std::move(fresh);
}

void Roster::Attach(RankRef rank, SessionId session, const v1::Hello& hello) {
  RankState& state = StateOf(rank);
  INVARIANT(state.session == SessionId::kNone);
  const bool added = sessions_.emplace(session, rank).second;
  INVARIANT(added);
  // A process that has lost this leader's Welcome may have an earlier leader's birth by now. That
  // is the one by which the next leader will know it.
  if (state.endpoint.incarnation() == 0 || hello.endpoint().birth() < state.endpoint.birth()) {
    Take(rank, hello.endpoint());
  }
  state.node = hello.node();
  const auto offers = [&](const char* capability) {
    return std::ranges::count(hello.capabilities().offers(), capability) > 0;
  };
  state.tests_links = offers(kLinkTestCapability);
  state.has_chunks = offers(kChunksCapability);
  state.has_stripes = offers(kStripesCapability);
  state.changes_quickly = offers(kQuickChangeCapability);
  state.shares_quorum = offers(kSharedQuorumCapability);
  state.relayed = hello.relayed();
  state.session = session;
  if (!std::exchange(state.alive, true)) ++rank.replica->alive_ranks;
  last_arrival_ = leader_.now;
  Hear(rank, leader_.now, quiet_after());
  rank.replica->overlapped_heal = hello.overlapped_heal();
  rank.replica->rolling_heal = hello.rolling_heal();
  rank.replica->hot_spare = hello.hot_spare();
  rank.replica->generated_name = hello.generated_name();
  highest_epoch_ = std::max(highest_epoch_, hello.epoch());
  highest_step_ = std::max(highest_step_, hello.job_step());
  if (!closed(state)) last_in_use_ = leader_.now;
  if (leader_.orders.drains(state.endpoint.incarnation())) RequestDrain(*rank.replica);
}

SessionId Roster::Detach(RankRef rank) {
  RankState& state = StateOf(rank);
  sessions_.erase(state.session);
  SetReport(*rank.replica, state, nullptr);
  state.quorum_in_flight_until = Time::min();
  rank.replica->ready = false;
  return std::exchange(state.session, SessionId::kNone);
}

std::vector<SessionId> Roster::DetachAll(Replica& replica) {
  std::vector<SessionId> sessions(replica.ranks.size());
  for (uint32_t rank = 0; rank < sessions.size(); ++rank) sessions[rank] = Detach({&replica, rank});
  return sessions;
}

void Roster::AwaitReturn(RankRef rank) { rank.replica->heard[rank.rank] = leader_.now; }

void Roster::MarkDead(RankRef rank) {
  RankState& state = StateOf(rank);
  INVARIANT(state.session == SessionId::kNone);
  Replica& replica = *rank.replica;
  if (std::exchange(state.alive, false)) --replica.alive_ranks;
  // Until a replica has been complete its ranks share nothing, so any process may take this rank.
  if (replica.taken_ranks == replica.ranks.size()) return;
  if (Taken(state)) --replica.taken_ranks;
  const bool was_eldest = state.endpoint.birth() <= replica.eldest_birth;
  replica.heal_bytes -= state.heal_bytes;
  state = {};
  if (was_eldest) replica.eldest_birth = EldestBirth(replica);
  if (!replica.any_alive()) {
    replica.drain = false;
    replica.leave_by = kNever;
  }
}

bool Roster::ShouldCancelSiblings(Replica& replica) {
  return !std::exchange(replica.siblings_cancelled, true);
}

void Roster::OnReport(RankRef rank, const std::shared_ptr<const v1::Report>& report,
                      uint32_t place) {
  RankState& state = StateOf(rank);
  const v1::Report* last = state.report.get();
  const OwnFigures own(*report, place);
  Hear(rank, leader_.now, quiet_after());
  const bool moved_on = std::exchange(state.entered_epoch, report->epoch()) != report->epoch();
  if (!report->has_join() || moved_on) state.quorum_in_flight_until = Time::min();
  if (last == nullptr || moved_on) rank.replica->siblings_cancelled = false;
  if (last == nullptr || ProgressKey(*last) != ProgressKey(*report)) {
    state.stalled_since = leader_.now;
  }
  if (last != nullptr && Moving(state, *report, own)) last_excuse_ = leader_.now;
  rank.replica->heal_bytes += own.heal_bytes() - std::exchange(state.heal_bytes, own.heal_bytes());
  state.collective_bytes = own.collective_bytes();
  SetReport(*rank.replica, state, report);
  state.place = place;
}

Roster::Change Roster::OnReport(const RanksRef& from,
                                const std::shared_ptr<const v1::Report>& report,
                                uint32_t first_place) {
  Replica& replica = *from.replica;
  for (const uint32_t rank : from.ranks) OnReport({&replica, rank}, report, first_place++);
  if (report->excused()) last_excuse_ = leader_.now;
  if (report->drain()) {
    RequestDrain(replica);
    replica.leave_by = std::min(replica.leave_by, leader_.now + kLongestWaitAfterSigterm);
  }

  const bool ready = AllAskToJoin(from);
  Change change{.readiness = ready != std::exchange(replica.ready, ready)};
  if (ready && change.readiness) {
    replica.ready_since = leader_.now;
    change.arrived = eligible(replica) && !std::exchange(replica.introduced, true);
  }
  if (change.arrived) last_arrival_ = leader_.now;
  return change;
}

void Roster::RequestDrain(Replica& replica) const {
  replica.drain = true;
  replica.leave_by = std::min(replica.leave_by, leader_.now + StragglerTimeout(record_));
}

bool Roster::AllAskToJoin(const RanksRef& changed) const {
  const Replica& replica = *changed.replica;
  const auto is_behind = [&](uint32_t rank) { return HasEpochToRun(replica, rank); };
  if (replica.asking_ranks < replica.ranks.size()) return false;
  if (replica.ready) return std::ranges::none_of(changed.ranks, is_behind);
  for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
    if (is_behind(rank)) return false;
  }
  return true;
}

void Roster::OnQuorumSent(SessionId session) {
  StateOf(sessions_.at(session)).quorum_in_flight_until =
      leader_.now + HeartbeatTimeout(record_) / 2;
}

std::vector<Replica*> Roster::TakeIntoQuorum() {
  std::vector<Replica*> members;
  members.reserve(record_.members_size());
  for (const v1::Member& member : record_.members()) {
    Replica* replica = members.emplace_back(Find(member.replica()));
    INVARIANT(replica != nullptr && replica->ready && eligible(*replica));
    replica->ready = false;
  }
  return members;
}

std::vector<Replica*> Roster::TakeIntoPreparedQuorum() {
  std::vector<Replica*> members;
  members.reserve(record_.members_size());
  for (const v1::Member& member : record_.members()) {
    Replica* replica = Find(member.replica());
    const bool here =
        replica != nullptr && std::ranges::equal(replica->ranks, member.ranks(), SameProcess);
    members.push_back(here ? replica : nullptr);
    if (here) replica->ready = false;
  }
  return members;
}

std::vector<RankRef> Roster::Tick() {
  std::vector<RankRef> silent;
  const Duration timeout = HeartbeatTimeout(record_);
  if (in_use()) last_in_use_ = leader_.now;
  for (auto& [name, replica] : replicas_) {
    if (!replica.any_alive()) continue;
    last_alive_ = leader_.now;
    for (uint32_t rank = 0; rank < replica.heard.size(); ++rank) {
      if (leader_.now - replica.heard[rank] >= timeout && replica.ranks[rank].alive) {
        silent.push_back({&replica, rank});
      }
    }
  }
  return silent;
}

void Roster::Prune() {
  if (replicas_.size() <= kNamesRemembered) return;
  std::vector<std::pair<Time, std::string>> unused;
  for (const auto& [name, replica] : replicas_) {
    if (!replica.member && !replica.any_alive()) unused.emplace_back(replica.heard[0], name);
  }
  if (unused.size() <= kNamesRemembered) return;
  std::ranges::sort(unused);
  unused.resize(unused.size() - kNamesRemembered);
  for (const auto& [heard, name] : unused) replicas_.erase(name);
}

void Roster::Clear() {
  INVARIANT(sessions_.empty());
  replicas_.clear();
}

std::optional<RankRef> Roster::Find(SessionId session) const {
  const auto found = sessions_.find(session);
  return found == sessions_.end() ? std::nullopt : std::optional(found->second);
}

Replica* Roster::Find(const std::string& name) {
  const auto found = replicas_.find(name);
  return found == replicas_.end() ? nullptr : &found->second;
}

std::vector<Replica*> Roster::Select(const v1::Selector& selector) {
  const auto matches = [&](const RankState& rank) { return Matches(selector, rank); };
  std::vector<Replica*> selected;
  for (auto& [name, replica] : replicas_) {
    if (!selector.replica().empty() && selector.replica() != name) continue;
    if (std::ranges::any_of(replica.ranks, matches)) selected.push_back(&replica);
  }
  return selected;
}

bool Roster::closed(const RankState& rank) const {
  return rank.endpoint.birth() != 0 && rank.endpoint.birth() < record_.closure().births_below();
}

bool Roster::gone(const Replica& replica, uint32_t rank) const {
  return !replica.ranks[rank].alive &&
         leader_.now - replica.heard[rank] >= HeartbeatTimeout(record_);
}

Duration Roster::quiet_after() const {
  const bool large = IsLargeJob(replicas_.size(), record_.settings().ranks_per_replica());
  return HeartbeatTimeout(record_) * (large ? 5 : 4) / 8;
}

bool Roster::WasQuiet(const Replica& replica) const {
  const Time lately = leader_.now - quiet_after();
  return replica.heard_after_gap > lately || replica.longest_unheard_since() < lately;
}

bool Roster::MostlyQuiet(const std::vector<Replica*>& replicas) const {
  const auto quiet = [&](const Replica* replica) {
    return replica != nullptr && WasQuiet(*replica);
  };
  return 2 * std::ranges::count_if(replicas, quiet) > std::ssize(replicas);
}

bool Roster::any_gone(const Replica& replica) const {
  for (uint32_t rank = 0; !replica.whole() && rank < replica.ranks.size(); ++rank) {
    if (gone(replica, rank)) return true;
  }
  return false;
}

bool Roster::eligible(const Replica& replica) const {
  return !replica.dismissal && replica.eldest_birth >= record_.closure().births_below();
}

const std::string* Roster::CordonOn(const Replica& replica) const {
  if (leader_.orders.cordons().empty()) return nullptr;
  const std::string* checked = nullptr;
  for (const RankState& rank : replica.ranks) {
    if (checked != nullptr && *checked == rank.node) continue;
    checked = &rank.node;
    if (leader_.orders.cordoned(rank.node)) return checked;
  }
  return nullptr;
}

bool Roster::in_use() const {
  return std::ranges::any_of(replicas_, [&](const auto& entry) {
    return std::ranges::any_of(entry.second.ranks,
                               [&](const RankState& rank) { return rank.alive && !closed(rank); });
  });
}

std::optional<Roster::MissedEpoch> Roster::FindMissedEpoch(const RankState& state,
                                                           uint32_t rank) const {
  for (const v1::PastEpoch& past : record_.past()) {
    if (past.epoch() <= state.report->epoch()) continue;
    for (const v1::Member& member : past.unclaimed()) {
      if (std::cmp_less(rank, member.ranks_size()) &&
          SameProcess(state, member.ranks(static_cast<int>(rank)))) {
        return MissedEpoch{&past.plan(), &member};
      }
    }
  }
  return std::nullopt;
}

bool Roster::HasEpochToRun(const Replica& replica, uint32_t rank) const {
  const RankState& state = replica.ranks[rank];
  return (replica.member && state.report->epoch() < record_.plan().epoch()) ||
         FindMissedEpoch(state, rank).has_value();
}

}  // namespace lightship::protocol
