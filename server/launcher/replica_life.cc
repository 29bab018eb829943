#include "server/launcher/replica_life.h"

#include <algorithm>
#include <utility>

namespace lightship::launcher {

ReplicaLife::ReplicaLife(int index, int ranks, Duration stop_grace, Decisions& decisions)
    : index_(index), ranks_(ranks), stop_grace_(stop_grace), decisions_(&decisions) {}

void ReplicaLife::Start(Time now) {
  phase_ = Phase::kRunning;
  deadline_ = kNever;
  instance_ = {.began = now};
  decisions_->actions.push_back({Action::Kind::kStart, index_});
}

void ReplicaLife::OnReport(protocol::AgentReport::Kind kind) {
  using Kind = protocol::AgentReport::Kind;
  if (kind == Kind::kDrained && phase_ == Phase::kRunning) instance_.drained = true;
  if (kind == Kind::kAtEnd) instance_.at_end = true;
  if (kind == Kind::kLate) instance_.late = true;
  if (kind == Kind::kFinished) instance_.finished = instance_.has_closed_a_job = true;
  if (kind == Kind::kReplaced) instance_.replaced = true;
  // One command may run several jobs in turn, or join again after a drain.
  if (kind == Kind::kCommitted || kind == Kind::kDrained) {
    instance_.at_end = instance_.late = instance_.finished = false;
  }
  if (kind == Kind::kCommitted && instance_.exits == 0) instance_.drained = false;
}

void ReplicaLife::OnExit(int rank, Exit exit, Time now) {
  if (instance_.drained && exit.succeeded()) exit.code = kDrainedCode;
  ++instance_.exits;
  // A rank's fault matters more than the drain of another.
  const bool first = instance_.cause.succeeded() ||
                     (instance_.cause.drained() && !exit.succeeded() && phase_ == Phase::kRunning);
  if (first) {
    instance_.cause = exit;
    instance_.cause_rank = rank;
  }
  const bool broken = !exit.succeeded() && !exit.drained();
  if (broken || instance_.exits == ranks_) {
    Terminate(kFailureGrace, now);
  } else if (exit.drained() && phase_ == Phase::kRunning) {
    // The other ranks are leaving too, and may be writing a checkpoint.
    deadline_ = now + stop_grace_;
  }
}

void ReplicaLife::AwaitExits(Time now) {
  if (phase_ == Phase::kRunning) deadline_ = std::min(deadline_, now + stop_grace_);
}

bool ReplicaLife::Tick(Time now) {
  if (now < deadline_) return false;
  if (phase_ == Phase::kRunning) {
    Terminate(kFailureGrace, now);
  } else if (phase_ == Phase::kStopping) {
    if (instance_.sent_kill) return true;
    Kill(now);
  }
  return false;
}

bool ReplicaLife::OnGone() {
  if (phase_ != Phase::kStopping) return false;
  phase_ = Phase::kDone;
  return true;
}

void ReplicaLife::Terminate(Duration grace, Time now) {
  if (phase_ != Phase::kRunning) return;
  phase_ = Phase::kStopping;
  deadline_ = now + grace;
  decisions_->actions.push_back({Action::Kind::kTerminate, index_});
}

void ReplicaLife::Kill(Time now) {
  if (std::exchange(instance_.sent_kill, true)) return;
  phase_ = Phase::kStopping;
  deadline_ = now + kKillTimeout;
  decisions_->actions.push_back({Action::Kind::kKill, index_});
}

Duration ReplicaLife::BackOff(bool blameless, Time now) {
  if (blameless || now - instance_.began >= kLongestBackOff) back_off_ = kFirstBackOff;
  phase_ = Phase::kBackingOff;
  deadline_ = now + back_off_;
  return std::exchange(back_off_, std::min(2 * back_off_, kLongestBackOff));
}

void ReplicaLife::CancelRestart() {
  if (phase_ == Phase::kBackingOff) phase_ = Phase::kDone;
}

}  // namespace lightship::launcher
