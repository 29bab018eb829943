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

Supervisor::Supervisor(const RunOptions& options)
    : options_(options), replicas_(options.replicas) {}

void Supervisor::Tick(const protocol::JobStatus& job, Time now) {
  job_ = job;
  // Steps that are done over again after a rollback are no progress.
  if (job.step > highest_step_) {
    highest_step_ = job.step;
    for (Replica& replica : replicas_) replica.failures_since_progress = 0;
  }
  for (int i = 0; i < options_.replicas; ++i) {
    if (now >= replicas_[i].deadline) OnDeadline(i, now);
  }
}

void Supervisor::OnDeadline(int index, Time now) {
  const Replica& replica = replicas_[index];
  if (replica.phase == Phase::kBackingOff) {
    Start(index, now);
  } else if (replica.phase == Phase::kRunning) {
    Terminate(index, kFailureGrace, now);
  } else if (replica.phase == Phase::kStopping && !replica.instance.sent_kill) {
    SendKill(index, now);
  } else if (replica.phase == Phase::kStopping) {
    decisions_.notes.push_back(
        absl::StrCat("a process of ", ReplicaName(index), " outlives SIGKILL; giving up on it"));
    OnGone(index, now);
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

void Supervisor::OnExit(int replica, int rank, Exit exit, Time now) {
  Instance& instance = replicas_[replica].instance;
  ++instance.exits;
  // A rank's fault matters more than the drain of another.
  const bool first = instance.cause.succeeded() || (instance.cause.drained() && !exit.succeeded() &&
                                                    phase(replica) == Phase::kRunning);
  if (first) {
    instance.cause = exit;
    instance.cause_rank = rank;
  }
  const bool broken = !exit.succeeded() && !exit.drained();
  if (broken || instance.exits == options_.ranks_per_replica) {
    Terminate(replica, kFailureGrace, now);
  } else if (exit.drained() && phase(replica) == Phase::kRunning) {
    // The other ranks are leaving too, and may be writing a checkpoint.
    replicas_[replica].deadline = now + options_.stop_grace;
  }
}

void Supervisor::OnGone(int replica, Time now) {
  if (phase(replica) != Phase::kStopping) return;
  replicas_[replica].phase = Phase::kDone;
  const Instance& instance = replicas_[replica].instance;
  if (stopping_) return;
  if (instance.victim) {
    replicas_[replica].back_off = kFirstBackOff;
    if (!job_finished_) BackOff(replica, now);
  } else if (instance.cause.succeeded()) {
    any_succeeded_ = true;
  } else {
    OnFailure(replica, now);
  }
}

void Supervisor::OnFailure(int index, Time now) {
  Replica& replica = replicas_[index];
  const Instance& instance = replica.instance;
  const std::string what =
      absl::StrCat(RankName(index, instance.cause_rank, options_.ranks_per_replica), " ",
                   instance.cause.ToString());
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
    if (now - instance.began >= kLongestBackOff) replica.back_off = kFirstBackOff;
    decisions_.notes.push_back(
        absl::StrCat(what, "; restarting it in ", base::FormatDuration(replica.back_off)));
    BackOff(index, now);
  }
}

void Supervisor::Stop(absl::Status why, Time now) {
  if (std::exchange(stopping_, true)) return;
  error_.Update(std::move(why));
  CancelRestarts();
  for (int i = 0; i < options_.replicas; ++i) Terminate(i, options_.stop_grace, now);
}

void Supervisor::KillStoppingReplicas(Time now) {
  for (int i = 0; i < options_.replicas; ++i) {
    if (phase(i) == Phase::kStopping) SendKill(i, now);
  }
}

std::vector<int> Supervisor::Holders() const {
  std::vector<int> holders;
  for (int i = 0; i < options_.replicas; ++i) {
    const Instance& instance = replicas_[i].instance;
    const Role role = StatusOf(job_, i).role;
    // Until the epoch moves on, the lighthouse may be describing the replica's previous instance.
    if (phase(i) == Phase::kRunning && instance.exits == 0 && job_.epoch > instance.epoch &&
        (role == Role::kContributing || role == Role::kHotSpare)) {
      holders.push_back(i);
    }
  }
  return holders;
}

void Supervisor::Kill(int replica, Time now) {
  replicas_[replica].instance.victim = true;
  SendKill(replica, now);
}

Decisions Supervisor::TakeDecisions() { return std::exchange(decisions_, {}); }

bool Supervisor::done() const {
  return std::ranges::all_of(replicas_, [](const Replica& r) { return r.phase == Phase::kDone; });
}

absl::Status Supervisor::result() const {
  if (!error_.ok() || any_succeeded_) return error_;
  return absl::AbortedError("the last step was committed, but no replica lived to exit with 0");
}

void Supervisor::Start(int index, Time now) {
  Replica& replica = replicas_[index];
  if (replica.starts++ > 0) ++restarts_;
  replica.phase = Phase::kRunning;
  replica.deadline = kNever;
  replica.instance = {.began = now, .epoch = job_.epoch};
  decisions_.actions.push_back({Action::Kind::kStart, index});
}

void Supervisor::Terminate(int index, Duration grace, Time now) {
  Replica& replica = replicas_[index];
  if (replica.phase != Phase::kRunning) return;
  replica.phase = Phase::kStopping;
  replica.deadline = now + grace;
  decisions_.actions.push_back({Action::Kind::kTerminate, index});
}

void Supervisor::SendKill(int index, Time now) {
  Replica& replica = replicas_[index];
  if (std::exchange(replica.instance.sent_kill, true)) return;
  replica.phase = Phase::kStopping;
  replica.deadline = now + kKillTimeout;
  decisions_.actions.push_back({Action::Kind::kKill, index});
}

void Supervisor::BackOff(int index, Time now) {
  Replica& replica = replicas_[index];
  replica.phase = Phase::kBackingOff;
  replica.deadline = now + replica.back_off;
  replica.back_off = std::min(2 * replica.back_off, kLongestBackOff);
}

void Supervisor::CancelRestarts() {
  for (Replica& replica : replicas_) {
    if (replica.phase == Phase::kBackingOff) replica.phase = Phase::kDone;
  }
}

// A step may take longer than several failures do, so a healthy contributor counts as progress.
bool Supervisor::SomebodyTrains() const {
  return job_.waiting_for.empty() && std::ranges::any_of(Holders(), [&](int i) {
           return replicas_[i].failures_since_progress == 0;
         });
}

}  // namespace lightship::launcher
