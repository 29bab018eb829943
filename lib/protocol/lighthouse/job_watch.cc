// Finding the ranks that wait for something that will not come.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/job.h"

namespace lightship::protocol {
namespace {

bool WaitsInLane(const RankState& rank) {
  return rank.report != nullptr && protocol::WaitsInLane(*rank.report);
}

std::string KeptWaiting(const std::vector<std::string>& names, Duration timeout) {
  return absl::StrCat(base::ListOf(names), " kept the others waiting for ",
                      base::FormatDuration(timeout), " (straggler_timeout)");
}

}  // namespace

void Job::CheckReplicaGroup(Replica& replica) {
  const auto waiter = std::ranges::find_if(replica.ranks, [](const RankState& rank) {
    return rank.report != nullptr && rank.report->replica().waiting_in() != 0;
  });
  if (waiter == replica.ranks.end()) return;
  const uint64_t epoch = waiter->report->epoch();
  std::optional<v1::Cause> fault;
  std::vector<RankView> views;
  for (uint32_t index = 0; index < replica.ranks.size(); ++index) {
    const RankState& rank = replica.ranks[index];
    if (gone(rank)) {
      fault = MakeCause(v1::Cause::KIND_LOST, RankName(replica.name, index) + " is gone");
    } else if (rank.report != nullptr && rank.report->epoch() == epoch) {
      views.push_back({&replica.name, index, rank.report.get()});
    } else if (rank.report != nullptr && rank.report->has_join() &&
               !HasEpochToRun({&replica, index})) {
      // A new lighthouse cannot see that this process has replaced the one that is waited for.
      fault = MakeCause(v1::Cause::KIND_LOST, RankName(replica.name, index) + " was restarted");
    }
  }
  if (!fault) fault = FindStuck(views, Group::kReplica);
  if (!fault) return;
  for (const RankView& view : views) {
    Cancel(replica.ranks[view.rank], /*replica_group=*/true, *fault);
  }
}

std::optional<v1::Cause> Job::FindLaneFault(uint32_t lane) const {
  std::vector<RankView> views;
  for (const v1::Member& member : record_.members()) {
    const Replica* replica = members_[member.index()];
    if (replica == nullptr || gone(replica->ranks[lane])) {
      const auto why = lost_.find(member.index());
      return MakeCause(v1::Cause::KIND_LOST, why != lost_.end()
                                                 ? why->second
                                                 : RankName(member.replica(), lane) + " is gone");
    }
    const v1::Report* report = replica->ranks[lane].report.get();
    if (report != nullptr && report->epoch() == record_.plan().epoch()) {
      views.push_back({&replica->name, lane, report});
    }
  }
  if (auto fault = FindStuck(views, Group::kLane)) return fault;
  return FindStuck(views, Group::kGradients);
}

void Job::CheckLanes() {
  if (storing_ || recovering_) return;
  std::map<uint32_t, std::vector<const RankState*>> waiters;
  for (const auto& [name, replica] : roster_.replicas()) {
    for (uint32_t lane = 0; lane < replica.ranks.size(); ++lane) {
      const RankState& rank = replica.ranks[lane];
      if (!WaitsInLane(rank)) continue;
      if (replica.member && rank.report->epoch() == record_.plan().epoch()) {
        waiters[lane].push_back(&rank);
      } else {
        Cancel(rank, /*replica_group=*/false,
               MakeCause(v1::Cause::KIND_LOST, "the job has gone on without " + name));
      }
    }
  }
  for (const auto& [lane, ranks] : waiters) {
    const std::optional<v1::Cause> fault = FindLaneFault(lane);
    if (!fault) continue;
    if (running()) return Abort(*fault);
    for (const RankState* rank : ranks) Cancel(*rank, /*replica_group=*/false, *fault);
  }
}

bool Job::Overdue(const RankState& rank) const {
  if (rank.report == nullptr || rank.report->epoch() != record_.plan().epoch()) return false;
  const bool blocked =
      WaitsInLane(rank) ||
      (running() ? rank.report->parked() && rank.report->round() == ballot_->round()
                 : rank.report->has_join());
  const Time since = std::max({rank.stalled_since, excused_at_, unblocked_at_});
  return blocked && reign_.now - since >= straggler_timeout();
}

void Job::CheckStragglers() {
  if (storing_ || recovering_) return;
  // Only a holder's patience counts, so dropping those it waits for never drops the last one.
  const auto overdue = [&](const Replica* member) {
    return member != nullptr && !lost_.contains(*member->member) &&
           (*member->member < record_.plan().holders() || (!running() && ended()->commits() > 0)) &&
           std::ranges::any_of(member->ranks, [&](const RankState& rank) { return Overdue(rank); });
  };
  if (std::ranges::none_of(members_, overdue)) return;
  if (!running()) return DropLateSurvivors();
  if (!lost_.empty()) return;

  std::vector<const Replica*> stragglers =
      FindStragglers({members_.begin(), members_.end()}, record_.plan().epoch(), ballot_->round());
  if (stragglers.empty()) {
    return Abort(MakeCause(
        v1::Cause::KIND_LINK,
        absl::StrCat("a collective has not moved for ", base::FormatDuration(straggler_timeout()),
                     " (straggler_timeout) although all its ranks are in it; check the network "
                     "between the replicas")));
  }
  // The holder that waits may itself have a rank that is late.
  const auto holders = std::ranges::count_if(
      stragglers, [&](const Replica* r) { return *r->member < record_.plan().holders(); });
  if (std::cmp_equal(holders, record_.plan().holders())) stragglers.erase(stragglers.begin());
  if (stragglers.empty()) return;

  v1::PastEpoch past;
  std::vector<std::string> names;
  for (const Replica* straggler : stragglers) {
    names.push_back(straggler->name);
    past.add_dropped(straggler->name);
    EmitOnceStored(Event::Kind::kLost, straggler->name,
                   KeptWaiting({straggler->name}, straggler_timeout()));
  }
  Abort(MakeCause(v1::Cause::KIND_STRAGGLER, KeptWaiting(names, straggler_timeout())),
        std::move(past));
}

void Job::DropLateSurvivors() {
  const v1::Cause cause = MakeCause(
      v1::Cause::KIND_STRAGGLER, "a collective between steps did not end within straggler_timeout");
  for (const Replica* member : members_) {
    if (member == nullptr || member->ready || lost_.contains(*member->member)) continue;
    bool waits = false;
    for (const RankState& rank : member->ranks) {
      if (!WaitsInLane(rank)) continue;
      waits = true;
      Cancel(rank, /*replica_group=*/false, cause);
    }
    if (waits || !eligible(*member)) continue;
    const std::string why = KeptWaiting({member->name}, straggler_timeout());
    lost_.emplace(*member->member, why);
    Emit(Event::Kind::kLost, member->name, why);
  }
}

}  // namespace lightship::protocol
