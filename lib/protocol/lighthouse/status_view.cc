#include "lib/protocol/lighthouse/status_view.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/heal_text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/lighthouse/diagnosis.h"
#include "lib/protocol/lighthouse/replies.h"
#include "lib/protocol/lighthouse/speeds.h"

namespace lightship::protocol {
namespace {

// A job that has committed more recently than this needs no diagnosis.
constexpr Duration kWorthExplaining = std::chrono::seconds(1);
// A rank that is silent for this long has missed several heartbeats.
constexpr Duration kSuspiciousSilence = std::chrono::seconds(1);

void DescribeMember(const JobView& job, const Replica& member, ReplicaStatus& status) {
  using Role = ReplicaStatus::Role;
  const Part part = PartOf(job.plan(), *member.member);
  if (part == Part::kContributor) {
    status.role = Role::kContributing;
  } else if (part == Part::kSpare) {
    status.role = Role::kHotSpare;
  } else {
    status.role = Role::kHealing;
    status.rolling = part == Part::kRolling;
    if (member.stats.healing && member.stats.heal) status.heal = member.stats.heal->Describe();
  }
}

ReplicaStatus DescribeReplica(const JobView& job, const Replica& replica) {
  using Role = ReplicaStatus::Role;
  ReplicaStatus status{.name = replica.name,
                       .node = replica.ranks[0].node,
                       .lateness = replica.stats.lateness,
                       .heal_bytes = JobStats::HealBytes(replica),
                       .left = !job.roster.eligible(replica)};
  if (const auto& report = replica.ranks[0].report) status.step = report->position().step();
  status.ranks_alive = replica.alive_ranks;
  status.silence = job.now() - replica.longest_unheard_since();
  if (status.ranks_alive == 0 || replica.dismissal) {
    status.dropped = !status.left;
    return status;
  }
  status.draining = replica.drain;
  status.cordoned = job.roster.cordoned(replica);
  status.batches = ShareOf(job, replica);
  status.batch_time = replica.pace.batch_time();
  status.slowdown = IsSlow(job, replica) ? replica.pace.ratio() : 0;
  status.blocked =
      replica.ready && !job.running() && job.now() - replica.ready_since >= kWorthExplaining;
  if (job.members.survives(&replica)) {
    DescribeMember(job, replica, status);
  } else if (replica.reputation.held(job.now())) {
    status.role = Role::kHeldBack;
  } else {
    status.role = replica.ready ? Role::kWaiting : Role::kStarting;
    status.spare = replica.ready && job.record().has_plan() && !job.admission.HasRoomFor(replica) &&
                   job.members.losses().empty();
    status.untested = job.admission.IsNewcomer(replica) && replica.needs_link_test(job.now());
    status.dropped = !replica.ready && replica.introduced && !status.left;
  }
  return status;
}

// Explains a job in which no replica asks for a quorum.
std::string DiagnoseForming(const JobView& job) {
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (!replica.any_alive() || !job.roster.eligible(replica)) continue;
    if (replica.whole()) return name + " is connected, but has not started a step";
    return absl::StrCat("waiting for the rest of ", name, ": ", MissingRanksOf(replica));
  }
  return "no replica is connected";
}

std::string DiagnoseRunning(const JobView& job, const JobStats& stats) {
  const Time began = std::max(stats.committed_at(), job.unblocked_at);
  // The ranks of a large job may be quiet for longer.
  const bool large = IsLargeJob(job.plan().members(), job.settings().ranks_per_replica());
  const Duration suspicious =
      std::max(kSuspiciousSilence, large ? job.roster.quiet_after() : Duration());
  Time waiting_since = kNever;
  std::vector<RankView> views;
  const Replica* healer = nullptr;
  for (const Replica* member : job.members.replicas()) {
    if (member == nullptr) continue;
    if (healer == nullptr && JobStats::AwaitsState(*member)) healer = member;
    bool waits = false;
    for (uint32_t index = 0; index < member->ranks.size(); ++index) {
      const RankState& rank = member->ranks[index];
      const Duration silence = job.now() - member->heard[index];
      if (rank.report == nullptr || silence >= suspicious) {
        return absl::StrCat(RankName(member->name, index), " has been silent for ",
                            base::FormatDuration(silence), ", and is dropped after ",
                            base::FormatDuration(HeartbeatTimeout(job.record())),
                            " (heartbeat_timeout)");
      }
      if (index > 0 && rank.report.get() == views.back().report) {
        ++views.back().more;
      } else {
        views.push_back({&member->name, index, rank.report.get()});
        waits = WaitsInLane(*rank.report) || rank.report->has_vote();
      }
      if (waits) waiting_since = std::min(waiting_since, std::max(began, rank.stalled_since));
    }
  }
  if (healer != nullptr) {
    const HealStatus heal = healer->stats.heal ? healer->stats.heal->Describe() : HealStatus();
    return absl::StrCat(healer->name, " has been healing from ",
                        JobStats::DescribeSources(job, *healer), " for ",
                        base::FormatDuration(job.now() - began), ", and has received ",
                        JobStats::HealBytes(*healer), " bytes",
                        heal.total > 0 ? ": " + DescribeHealSoFar(heal) : "");
  }
  return DescribeHoldup(views, job.plan().epoch(), job.epoch->round(), job.step(),
                        job.now() - (waiting_since == kNever ? began : waiting_since));
}

std::string Diagnose(const JobView& job, const JobStats& stats) {
  std::string reason = StallReason(job);
  if (job.log.storing() && !job.log.failing()) {
    reason = "waiting for the store to take the job's record";
  }
  if (reason.empty()) reason = job.running() ? DiagnoseRunning(job, stats) : DiagnoseForming(job);
  if (job.admission.aborts_in_a_row() < 2) return reason;
  return absl::StrCat("step ", job.step(), " was aborted ", job.admission.aborts_in_a_row(),
                      " times in a row, lastly: ", stats.last_abort(),
                      reason.empty() ? "" : "; now ", reason);
}

}  // namespace

JobStatus DescribeJob(const JobView& job, const JobStats& stats) {
  JobStatus status{.id = job.log.id(),
                   .epoch = job.plan().epoch(),
                   .step = job.step(),
                   .finished = job.record().finished(),
                   .waiting_for = StallReason(job),
                   .ranks_per_replica = job.settings().ranks_per_replica(),
                   .min_replicas = job.settings().min_replicas(),
                   .max_replicas = job.settings().max_replicas(),
                   .wait_for_slow = WaitForSlow(job)};
  bool going_on = false;
  status.replicas.reserve(job.roster.replicas().size());
  for (const auto& [name, replica] : job.roster.replicas()) {
    const ReplicaStatus& entry = status.replicas.emplace_back(DescribeReplica(job, replica));
    going_on = going_on || !entry.left;
    const bool member = replica.member && !entry.left && !entry.dropped;
    if (member && JobStats::CountsForQuorum(job, *replica.member)) ++status.quorum;
  }
  for (const v1::Metric& metric : job.metrics.values) {
    status.metrics[metric.name()] = metric.value();
  }
  const v1::Dismissal& closure = job.record().closure().dismissal();
  status.failed = !going_on && !job.running() && closure.kind() == v1::Dismissal::KIND_ERROR;
  if (status.failed) {
    status.diagnosis = "the job has failed: " + closure.text();
  } else if ((going_on || !status.finished) &&
             job.now() - stats.committed_at() >= kWorthExplaining) {
    status.diagnosis = Diagnose(job, stats);
  }
  return status;
}

JobStatus DescribeUnloadedJob(const JobLog& log) {
  const absl::Status& why = log.status();
  const bool unreadable = absl::IsDataLoss(why) || absl::IsFailedPrecondition(why);
  return {.id = log.id(),
          .loaded = false,
          .diagnosis = absl::StrCat(
              "waiting for the job's record: ", why.ok() ? "the store is slow" : why.message(),
              unreadable ? ". Restore or remove it, and running trainers carry on" : "")};
}

}  // namespace lightship::protocol
