#include "lib/protocol/lighthouse/watchdog.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/lighthouse/diagnosis.h"
#include "lib/protocol/lighthouse/replies.h"

namespace lightship::protocol {
namespace {

bool BlockedInLane(const RankState& rank) {
  return rank.report != nullptr && WaitsInLane(*rank.report);
}

// While the ranks wait for the lighthouse itself, nobody can be said to hold them up.
bool HeldUpByLighthouse(const JobView& job) { return job.log.storing() || job.recovering(); }

std::string KeptWaiting(const JobView& job, const std::string& who) {
  return absl::StrCat(who, " kept the others waiting for ",
                      base::FormatDuration(StragglerTimeout(job.record())), " (straggler_timeout)");
}

// If all its ranks wait for each other, a link between them has stalled. They are freed to connect
// anew, since TCP may take as long again as an outage to notice its end.
void AddStraggler(const JobView& job, const Replica& replica, Findings& findings) {
  const std::string why = KeptWaiting(job, replica.name);
  findings.stragglers.push_back({&replica, why});
  const bool all_wait = std::ranges::all_of(replica.ranks, [](const RankState& rank) {
    return rank.report != nullptr && rank.report->replica().waiting_in() != 0;
  });
  if (!all_wait) return;
  for (const RankState& rank : replica.ranks) {
    findings.cancels.push_back(
        CancelFor(rank, Group::kReplica, MakeCause(v1::Cause::KIND_STRAGGLER, why)));
  }
}

void CheckReplicaGroup(const JobView& job, const Replica& replica, Findings& findings) {
  const auto waiter = std::ranges::find_if(replica.ranks, [](const RankState& rank) {
    return rank.report != nullptr && rank.report->replica().waiting_in() != 0;
  });
  if (waiter == replica.ranks.end()) return;
  const uint64_t epoch = waiter->report->epoch();
  std::optional<v1::Cause> fault;
  std::vector<RankView> views;
  for (uint32_t index = 0; index < replica.ranks.size(); ++index) {
    const RankState& rank = replica.ranks[index];
    if (job.roster.gone(replica, index)) {
      fault = MakeCause(v1::Cause::KIND_LOST, RankName(replica.name, index) + " is gone");
    } else if (rank.report != nullptr && rank.report->epoch() == epoch) {
      views.push_back({&replica.name, index, rank.report.get()});
    } else if (rank.report != nullptr && rank.report->has_join() &&
               !job.roster.HasEpochToRun(replica, index)) {
      // This process has replaced the one that is waited for, before this leader took over.
      fault = MakeCause(v1::Cause::KIND_LOST, RankName(replica.name, index) + " was restarted");
    }
  }
  if (!fault) fault = FindStuck(views, Group::kReplica);
  if (!fault) return;
  for (const RankView& view : views) {
    findings.cancels.push_back(CancelFor(replica.ranks[view.rank], Group::kReplica, *fault));
  }
}

std::optional<v1::Cause> FindLaneFault(const JobView& job, uint32_t lane) {
  std::vector<RankView> views;
  for (const v1::Member& member : job.record().members()) {
    const Replica* replica = job.members.replicas()[member.index()];
    if (replica == nullptr || job.roster.gone(*replica, lane)) {
      const auto loss = job.members.losses().find(member.index());
      return MakeCause(v1::Cause::KIND_LOST, loss != job.members.losses().end()
                                                 ? loss->second.why
                                                 : RankName(member.replica(), lane) + " is gone");
    }
    const v1::Report* report = replica->ranks[lane].report.get();
    if (report != nullptr && report->epoch() == job.plan().epoch()) {
      views.push_back({&replica->name, lane, report});
    }
  }
  if (auto fault = FindStuck(views, Group::kLane)) return fault;
  return FindStuck(views, Group::kGradients);
}

// Whether the rank has waited for other replicas for straggler_timeout, with or without an excuse.
bool Overdue(const JobView& job, const RankState& rank) {
  if (rank.report == nullptr || rank.report->epoch() != job.plan().epoch()) return false;
  const bool blocked =
      BlockedInLane(rank) ||
      (job.running() ? rank.report->parked() && rank.report->round() == job.epoch->round()
                     : rank.report->has_join());
  return blocked && job.now() - rank.stalled_since >= StragglerTimeout(job.record());
}

// Only a waiting holder starts the straggler timeout. If a waiting healer could, the last replica
// with the state might be dropped.
bool AnyHolderOverdue(const JobView& job) {
  const Time excused_at = std::max(job.roster.last_excuse(), job.unblocked_at);
  if (job.now() - excused_at < StragglerTimeout(job.record())) return false;
  const uint32_t holders = job.running() ? job.plan().holders() : HoldersAtEnd(job.record());
  return std::ranges::any_of(job.members.replicas(), [&](const Replica* member) {
    return job.members.survives(member) && *member->member < holders &&
           std::ranges::any_of(
               member->ranks, [&](const RankState& rank) { return Overdue(job, rank); });
  });
}

Findings FindStragglersInRound(const JobView& job) {
  const std::vector<Replica*>& members = job.members.replicas();
  std::vector<const Replica*> stragglers =
      FindStragglers({members.begin(), members.end()}, job.plan().epoch(), job.epoch->round());
  if (stragglers.empty()) {
    const std::string text = absl::StrCat(
        "a collective has not moved for ", base::FormatDuration(StragglerTimeout(job.record())),
        " (straggler_timeout) although all its ranks are in it; check the network between the "
        "replicas");
    return {.end = EpochEnd{.cause = MakeCause(v1::Cause::KIND_LINK, text)}};
  }
  // The holder that waits may itself have a rank that is late. One holder must stay.
  const auto holders = std::ranges::count_if(
      stragglers, [&](const Replica* replica) { return *replica->member < job.plan().holders(); });
  if (std::cmp_equal(holders, job.plan().holders())) stragglers.erase(stragglers.begin());
  if (stragglers.empty()) return {};

  Findings findings;
  findings.end = EpochEnd{
      .cause = MakeCause(v1::Cause::KIND_STRAGGLER, KeptWaiting(job, NamesOf(stragglers)))};
  for (const Replica* straggler : stragglers) {
    AddStraggler(job, *straggler, findings);
    findings.end->dropped.push_back(*straggler->member);
  }
  return findings;
}

// Between epochs, these are the survivors that have not asked to join the next.
Findings FindLateSurvivors(const JobView& job) {
  const v1::Cause cause = MakeCause(
      v1::Cause::KIND_STRAGGLER, "a collective between steps did not end within straggler_timeout");
  Findings findings;
  for (const Replica* member : job.members.replicas()) {
    if (!job.members.survives(member) || member->ready) continue;
    bool blocked = false;
    for (const RankState& rank : member->ranks) {
      if (!BlockedInLane(rank)) continue;
      blocked = true;
      findings.cancels.push_back(CancelFor(rank, Group::kLane, cause));
    }
    if (!blocked && job.roster.eligible(*member)) AddStraggler(job, *member, findings);
  }
  return findings;
}

}  // namespace

Findings CheckReplicaGroups(const JobView& job) {
  Findings findings;
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (replica.waiting_ranks > 0) CheckReplicaGroup(job, replica, findings);
  }
  return findings;
}

Findings CheckLanes(const JobView& job) {
  Findings findings;
  if (HeldUpByLighthouse(job)) return findings;
  std::map<uint32_t, std::vector<const RankState*>> waiters;
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (replica.waiting_ranks == 0) continue;
    for (uint32_t lane = 0; lane < replica.ranks.size(); ++lane) {
      const RankState& rank = replica.ranks[lane];
      if (!BlockedInLane(rank)) continue;
      if (replica.member && rank.report->epoch() == job.plan().epoch()) {
        waiters[lane].push_back(&rank);
      } else {
        findings.cancels.push_back(
            CancelFor(rank, Group::kLane,
                      MakeCause(v1::Cause::KIND_LOST, "the job has gone on without " + name)));
      }
    }
  }
  for (const auto& [lane, ranks] : waiters) {
    const std::optional<v1::Cause> fault = FindLaneFault(job, lane);
    if (!fault) continue;
    if (job.running()) {
      findings.end = EpochEnd{.cause = *fault};
      break;
    }
    for (const RankState* rank : ranks) {
      findings.cancels.push_back(CancelFor(*rank, Group::kLane, *fault));
    }
  }
  return findings;
}

Findings CheckStragglers(const JobView& job) {
  if (HeldUpByLighthouse(job) || !AnyHolderOverdue(job)) return {};
  if (!job.running()) return FindLateSurvivors(job);
  // An epoch that has lost a member is about to end for that reason.
  return job.members.losses().empty() ? FindStragglersInRound(job) : Findings();
}

}  // namespace lightship::protocol
