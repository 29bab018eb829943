#include "server/monitor/lighthouse_metrics.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "server/monitor/exposition.h"
#include "server/monitor/short_names.h"

namespace lightship::monitor {
namespace {

// These bound the number of time series. Unfinished jobs are preferred, and so are the replicas
// with the highest figures.
constexpr size_t kMostJobsExported = 256;
constexpr size_t kMostReplicasExported = 16;

struct ExportedJob {
  std::string labels;
  const JobHistory* history;
  v1::JobStatus status;
};

void WriteOwnMetrics(const History& history, Exposition& out) {
  const Snapshot& latest = history.latest();
  const History::Totals& totals = history.totals();
  out.Single("leader", "1 if this lighthouse leads.", latest.term != 0 ? 1 : 0);
  out.Single("term", "Its term as leader, or 0.", static_cast<double>(latest.term));
  out.Single("cordoned_nodes", "Nodes whose replicas may enter no quorum.",
             static_cast<double>(latest.cordoned_nodes.size()));
  out.Single("store_up", "1 if the last use of the leader record worked.",
             latest.store_error.empty() ? 1 : 0);
  out.Single("store_errors_total", "Store requests that failed or timed out.",
             static_cast<double>(totals.store_errors));
  out.HistogramFamily("store_request_seconds", "Time that the store took to answer.");
  out.Sample(WithLabel("", "operation", "read"), totals.store_read_times);
  out.Sample(WithLabel("", "operation", "write"), totals.store_write_times);
  out.Single("monitor_snapshots_total", "Times that the event loop described its jobs.",
             static_cast<double>(totals.snapshots));
  out.Single("monitor_snapshot_seconds_total", "The event loop's processor time spent on that.",
             InSeconds(totals.snapshot_cpu_time));
  out.Single("monitor_dropped_total", "Events left uncounted because monitoring fell behind.",
             static_cast<double>(totals.dropped_inputs));
}

void WriteFigures(const std::vector<ExportedJob>& jobs, Exposition& out) {
  const auto family = [&](const char* name, const char* help, auto value) {
    out.Family(name, help);
    for (const ExportedJob& job : jobs) {
      out.Sample(job.labels, static_cast<double>(value(job.status, job.history->totals())));
    }
  };
  using Status = const v1::JobStatus&;
  using Totals = const JobHistory::Totals&;
  family("commits_total", "Steps committed.", [](Status, Totals t) { return t.commits; });
  family("replica_losses_total", "Replicas that died or were dropped.",
         [](Status, Totals t) { return t.losses; });
  family("heals_total", "Replicas healed.", [](Status, Totals t) { return t.heals; });
  family("heal_bytes_total", "State received by replicas that were healed.",
         [](Status, Totals t) { return t.heal_bytes; });
  family("rollbacks_total", "Times that committed steps were given up.",
         [](Status, Totals t) { return t.rollbacks; });
  family("step", "The job's step.", [](Status s, Totals) { return s.step(); });
  family("quorum_size", "Replicas in the quorum, without hot spares and rolling ones.",
         [](Status s, Totals) { return s.quorum(); });
  family("hot_spares", "Spares that have the state and apply every update.",
         [](Status s, Totals) { return s.hot_spares(); });
  family("rolling_replicas", "Replicas that follow the job while their state arrives.",
         [](Status s, Totals) { return s.rolling(); });
  family("min_replicas", "The smallest quorum that may train.",
         [](Status s, Totals) { return s.min_replicas(); });
  family("idle_seconds", "Time since the last commit.",
         [](Status s, Totals) { return s.idle_seconds(); });
  family("stalled", "1 while the next commit is overdue.",
         [](Status s, Totals) { return s.state() == v1::JobStatus::STATE_STALLED; });
  family("failed", "1 if the job has failed.",
         [](Status s, Totals) { return s.state() == v1::JobStatus::STATE_FAILED; });
  family("goodput_ratio", "The share of the time since the first commit that was not lost.",
         [](Status s, Totals) { return s.goodput(); });
  family("slow_replicas", "Replicas that are much slower than the rest.",
         [](Status s, Totals) { return s.slow_replicas_size(); });
  family("slow_cost_ratio", "The share of a step that the others spend waiting for slow replicas.",
         [](Status s, Totals) { return s.slow_cost(); });
}

void WriteBreakdowns(const std::vector<ExportedJob>& jobs, Exposition& out) {
  out.Family("aborts_total", "Steps and heals aborted.");
  for (const ExportedJob& job : jobs) {
    for (const auto& [cause, count] : job.history->totals().aborts) {
      out.Sample(WithLabel(job.labels, "cause", cause), static_cast<double>(count));
    }
  }
  out.Family("lost_seconds_total", "Training time lost, counted when training goes on.");
  for (const ExportedJob& job : jobs) {
    for (const auto& [cause, time] : job.history->totals().lost) {
      out.Sample(WithLabel(job.labels, "cause", cause), InSeconds(time));
    }
  }
  out.HistogramFamily("step_seconds", "Time from one commit to the next.");
  for (const ExportedJob& job : jobs) out.Sample(job.labels, job.history->totals().step_times);
  out.Family("recorded", "The latest value that the trainers recorded in a committed step.");
  for (const ExportedJob& job : jobs) {
    for (const auto& [name, latest] : job.history->recorded()) {
      out.Sample(WithLabel(job.labels, "name", name), latest.value);
    }
  }
}

void WriteReplicas(const std::vector<ExportedJob>& jobs, Exposition& out) {
  out.Family("replicas", "Replicas in each role.");
  for (const ExportedJob& job : jobs) {
    std::array<double, v1::ReplicaStatus::Role_ARRAYSIZE> counts{};
    for (const auto& replica : job.history->latest().replicas) ++counts[RoleOf(replica)];
    for (size_t role = 1; role < counts.size(); ++role) {
      out.Sample(
          WithLabel(job.labels, "role", ShortName(static_cast<v1::ReplicaStatus::Role>(role))),
          counts[role]);
    }
  }
  // Writes the contributors with the highest values. Without `zeros`, 0 means that there is none.
  const auto highest = [&](const char* name, const char* help, bool zeros, auto value) {
    out.Family(name, help);
    for (const ExportedJob& job : jobs) {
      std::vector<const protocol::ReplicaStatus*> shown;
      for (const auto& replica : job.history->latest().replicas) {
        if (RoleOf(replica) != v1::ReplicaStatus::ROLE_CONTRIBUTING) continue;
        if (zeros || value(&replica) > 0) shown.push_back(&replica);
      }
      std::ranges::stable_sort(shown, std::greater(), value);
      shown.resize(std::min(shown.size(), kMostReplicasExported));
      for (const protocol::ReplicaStatus* replica : shown) {
        out.Sample(WithLabel(job.labels, "replica", replica->name), value(replica));
      }
    }
  };
  using Replica = const protocol::ReplicaStatus*;
  highest("vote_lateness_seconds",
          "How long after a step's first vote the replica's last one comes, smoothed.",
          /*zeros=*/true, [](Replica r) { return InSeconds(r->lateness); });
  highest("batch_seconds", "The replica's time to compute one batch.", /*zeros=*/false,
          [](Replica r) { return InSeconds(r->batch_time); });
  highest("slowdown_ratio", "A slow replica's time for a batch, over the typical replica's.",
          /*zeros=*/false, [](Replica r) { return r->slowdown; });
}

// Writes the heals that are least far along.
void WriteHeals(const std::vector<ExportedJob>& jobs, Exposition& out) {
  std::vector<std::pair<std::string, protocol::HealStatus>> shown;
  for (const ExportedJob& job : jobs) {
    std::vector<std::pair<std::string, protocol::HealStatus>> heals;
    for (const auto& replica : job.history->latest().replicas) {
      if (replica.left || !replica.heal || replica.heal->total == 0) continue;
      heals.emplace_back(WithLabel(job.labels, "replica", replica.name), *replica.heal);
    }
    std::ranges::stable_sort(heals, {}, [](const auto& each) { return each.second.share_done(); });
    heals.resize(std::min(heals.size(), kMostReplicasExported));
    shown.insert(shown.end(), heals.begin(), heals.end());
  }
  out.Family("heal_done_ratio", "The share of its state that a healing replica has.");
  for (const auto& [labels, heal] : shown) out.Sample(labels, heal.share_done());
  out.Family("heal_remaining_seconds", "How long the rest would take at the latest pace.");
  for (const auto& [labels, heal] : shown) {
    if (heal.left) out.Sample(labels, InSeconds(*heal.left));
  }
}

}  // namespace

std::string LighthouseMetrics(const History& history, const Scope& scope) {
  std::vector<const JobHistory*> visible = history.Jobs(scope);
  Exposition out;
  WriteOwnMetrics(history, out);
  out.Single("jobs", "Jobs in memory.", static_cast<double>(visible.size()));

  std::ranges::stable_partition(visible, [](auto* job) { return !job->latest().finished; });
  visible.resize(std::min(visible.size(), kMostJobsExported));
  std::vector<ExportedJob> jobs;
  for (const JobHistory* job : visible) {
    // The label is not called "job", which Prometheus uses for the scrape target.
    const protocol::JobId& id = job->latest().id;
    jobs.push_back({WithLabel(WithLabel("", "training_job", id.job), "run_id", id.run_id), job,
                    job->Status(/*with_replicas=*/false)});
  }
  WriteFigures(jobs, out);
  WriteBreakdowns(jobs, out);
  WriteReplicas(jobs, out);
  WriteHeals(jobs, out);
  return out.text();
}

}  // namespace lightship::monitor
