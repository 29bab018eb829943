#include "server/launcher/supervisor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"

namespace lightship::launcher {

using protocol::Event;
using Role = protocol::ReplicaStatus::Role;

protocol::ReplicaStatus StatusOf(const protocol::JobStatus& job, int replica) {
  const auto found =
      std::ranges::find(job.replicas, ReplicaName(replica), &protocol::ReplicaStatus::name);
  return found == job.replicas.end() ? protocol::ReplicaStatus() : *found;
}

Supervisor::Supervisor(const RunOptions& options) : options_(options) {
  for (int i = 0; i < options.replicas; ++i) {
    replicas_.push_back(
        {ReplicaLife(i, options.ranks_per_replica.value_or(1), options.stop_grace, decisions_)});
  }
}

void Supervisor::Tick(const protocol::JobStatus& job, Time now) {
  job_ = job;
  // Steps that are done over again after a rollback are no progress.
  if (job.step > highest_step_) {
    highest_step_ = job.step;
    for (Replica& replica : replicas_) replica.failures_since_progress = 0;
  }
  for (int i = 0; i < options_.replicas; ++i) {
    if (replicas_[i].life.due(now)) {
      Start(i, now);
    } else if (replicas_[i].life.Tick(now)) {
      decisions_.notes.push_back(
          absl::StrCat("a process of ", ReplicaName(i), " outlives SIGKILL; giving up on it"));
      OnGone(i, now);
    }
  }
}

void Supervisor::OnEvent(const Event& event, Time now) {
  if (event.kind == Event::Kind::kFailed) {
    Stop(absl::AbortedError(event.text), now);
  } else if (event.kind == Event::Kind::kFinished) {
    job_finished_ = true;
    CancelRestarts();
  } else if (event.kind == Event::Kind::kFormed) {
    job_finished_ = false;  // One command may run several jobs in turn.
  }
}

void Supervisor::OnReport(int replica, const protocol::AgentReport& report, Time /*now*/) {
  replicas_[replica].life.OnReport(report.kind);
}

void Supervisor::OnExit(int replica, int rank, Exit exit, Time now) {
  replicas_[replica].life.OnExit(rank, exit, now);
}

void Supervisor::OnGone(int index, Time now) {
  Replica& replica = replicas_[index];
  if (!replica.life.OnGone() || stopping_) return;
  if (replica.victim) {
    if (!job_finished_) replica.life.BackOff(/*blameless=*/true, now);
  } else if (replica.life.instance().cause.succeeded()) {
    any_succeeded_ = true;
  } else {
    OnFailure(index, now);
  }
}

void Supervisor::OnFailure(int index, Time now) {
  Replica& replica = replicas_[index];
  const ReplicaLife::Instance& instance = replica.life.instance();
  const std::string what = absl::StrCat(
      RankName(ReplicaName(index), instance.cause_rank, options_.ranks_per_replica.value_or(1)),
      " ", instance.cause.ToString());
  ++replica.failures;
  ++replica.failures_since_progress;

  if (job_finished_) {
    // A restart would hide a fault in saving the model. The others may still be saving theirs.
    const std::string late = absl::StrCat(what, " after the last step");
    decisions_.notes.push_back(late);
    if (!instance.cause.from_outside()) error_.Update(absl::AbortedError(late));
  } else if (options_.max_restarts && replica.failures > *options_.max_restarts) {
    Stop(absl::AbortedError(absl::StrCat(what, ", and --max-restarts ", *options_.max_restarts,
                                         " allows it no more restarts")),
         now);
  } else if (replica.failures_since_progress >= kCrashLoopFailures && !SomebodyTrains()) {
    Stop(absl::AbortedError(absl::StrCat(
             "crash loop: ", ReplicaName(index), " has ended ", replica.failures_since_progress,
             " times with no new step committed; the last time, ", what, " (see its output)")),
         now);
  } else {
    const Duration wait = replica.life.BackOff(/*blameless=*/false, now);
    decisions_.notes.push_back(
        absl::StrCat(what, "; restarting it in ", base::FormatDuration(wait)));
  }
}

void Supervisor::Stop(absl::Status why, Time now) {
  if (std::exchange(stopping_, true)) return;
  error_.Update(std::move(why));
  CancelRestarts();
  for (Replica& replica : replicas_) replica.life.Terminate(options_.stop_grace, now);
}

void Supervisor::KillStoppingReplicas(Time now) {
  for (int i = 0; i < options_.replicas; ++i) {
    if (phase(i) == Phase::kStopping) replicas_[i].life.Kill(now);
  }
}

std::vector<int> Supervisor::Holders() const {
  std::vector<int> holders;
  for (int i = 0; i < options_.replicas; ++i) {
    const Replica& replica = replicas_[i];
    const Role role = StatusOf(job_, i).role;
    // Until the epoch moves on, the lighthouse may be describing the replica's previous instance.
    if (phase(i) == Phase::kRunning && replica.life.instance().exits == 0 &&
        job_.epoch > replica.epoch && (role == Role::kContributing || role == Role::kHotSpare)) {
      holders.push_back(i);
    }
  }
  return holders;
}

void Supervisor::Kill(int replica, Time now) {
  replicas_[replica].victim = true;
  replicas_[replica].life.Kill(now);
}

Decisions Supervisor::TakeDecisions() { return std::exchange(decisions_, {}); }

bool Supervisor::done() const {
  return std::ranges::all_of(replicas_,
                             [](const Replica& r) { return r.life.phase() == Phase::kDone; });
}

absl::Status Supervisor::result() const {
  if (!error_.ok() || any_succeeded_) return error_;
  return absl::AbortedError("the last step was committed, but no replica lived to exit with 0");
}

void Supervisor::Start(int index, Time now) {
  Replica& replica = replicas_[index];
  if (replica.starts++ > 0) ++restarts_;
  replica.epoch = job_.epoch;
  replica.victim = false;
  replica.life.Start(now);
}

void Supervisor::CancelRestarts() {
  for (Replica& replica : replicas_) replica.life.CancelRestart();
}

// A step may take longer than several failures do, so a healthy contributor counts as progress.
bool Supervisor::SomebodyTrains() const {
  return job_.waiting_for.empty() && std::ranges::any_of(Holders(), [&](int i) {
           return replicas_[i].failures_since_progress == 0;
         });
}

}  // namespace lightship::launcher
