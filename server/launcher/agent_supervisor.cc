#include "server/launcher/agent_supervisor.h"

#include <sysexits.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "server/launcher/report.h"

namespace lightship::launcher {
namespace {

using v1::MeetRequest;
using v1::MeetResponse;

// How long a drained replica waits to hear whether it is to stay for another node's successor.
constexpr Duration kDrainedPatience = std::chrono::seconds(10);

}  // namespace

AgentSupervisor::AgentSupervisor(const RunOptions& options, NodePlacement placement,
                                 std::function<uint64_t()> random, Time now)
    : placement_(std::move(placement)),
      max_restarts_(options.max_restarts.value_or(kAgentRestarts)),
      stop_grace_(options.stop_grace),
      random_(std::move(random)),
      id_(random_()),
      born_(now) {
  for (const std::string& name : placement_.replicas) {
    const int index = static_cast<int>(replicas_.size());
    replicas_.push_back({ReplicaLife(index, placement_.local_ranks(), stop_grace_, decisions_)});
    replicas_.back().meeting.set_replica(name);
  }
}

void AgentSupervisor::Tick(Time now) {
  for (int i = 0; std::cmp_less(i, replicas_.size()); ++i) {
    Replica& replica = replicas_[i];
    if (replica.life.Tick(now)) {
      NoteOnce(replica, "a process outlives SIGKILL; giving up on it");
      OnGone(i, now);
    }
    if (!replica.life.due(now) || replica.state == MeetRequest::STATE_WAITING) continue;
    if (!spans_nodes()) {
      Start(replica, now);
      continue;
    }
    replica.state = MeetRequest::STATE_WAITING;
    replica.ticket = random_() | 1;
    replica.answered = now;
  }
}

void AgentSupervisor::Start(Replica& replica, Time now) {
  replica.last_news.clear();
  replica.interrupted.clear();
  replica.progressed = now;
  replica.life.Start(now);
}

void AgentSupervisor::OnReport(int index, const protocol::AgentReport& report, Time now) {
  using Kind = protocol::AgentReport::Kind;
  Replica& replica = replicas_[index];
  replica.life.OnReport(report.kind);
  if (report.kind == Kind::kCommitted || report.kind == Kind::kAtEnd) {
    replica.failure_at_end.reset();
  }
  if (report.kind != Kind::kCommitted) return;
  replica.progressed = now;
  // Steps that are done over again after a rollback are no progress.
  if (report.step <= replica.highest_step) return;
  replica.highest_step = report.step;
  replica.restarts_since_progress = 0;
}

void AgentSupervisor::OnExit(int index, int rank, Exit exit, Time now) {
  Replica& replica = replicas_[index];
  replica.life.OnExit(rank, exit, now);
  // The other nodes need not wait until the rest of the ranks here have been ended.
  const ReplicaLife::Instance& instance = replica.life.instance();
  const bool leaving = stopping_ || instance.drained || instance.finished;
  if (spans_nodes() && !leaving && !exit.succeeded() && !exit.drained()) {
    replica.state = MeetRequest::STATE_ENDED;
  }
}

void AgentSupervisor::OnGone(int index, Time now) {
  Replica& replica = replicas_[index];
  if (!replica.life.OnGone()) return;
  const ReplicaLife::Instance& instance = replica.life.instance();
  const Exit cause = instance.cause;
  const bool interrupted = !replica.interrupted.empty();
  // A rank whose GPU hangs drains and exits with EX_SOFTWARE, to be started again.
  const bool drained = cause.drained() || (instance.drained && cause.code != EX_SOFTWARE);

  const bool stopped = stopping_ || interrupted || drained;
  if ((instance.at_end || instance.finished) && !cause.succeeded() && !stopped) {
    replica.failure_at_end = {absl::AbortedError(DescribeExit(replica) + " after the last step"),
                              cause.from_outside() ? EXIT_FAILURE : kFailedAtEndCode};
  }
  // A command that was stopped after a job's end may have had more to do, such as another job.
  if (instance.finished && (cause.succeeded() || !stopped)) {
    OnFinish(replica);
  } else if (stopping_) {
    if (!cause.succeeded() && !cause.drained()) decisions_.notes.push_back(DescribeExit(replica));
    Settle(replica, Fate::kDrained);
  } else if (drained && !interrupted) {
    NoteOnce(replica, cause.drained() ? "drained" : "drained, and then " + DescribeExit(replica));
    if (!spans_nodes()) return Settle(replica, Fate::kDrained);
    replica.state = MeetRequest::STATE_DRAINED;
    replica.answered = now;
  } else if (cause.succeeded() && !interrupted) {
    Settle(replica, Fate::kFinished);
  } else {
    OnFailure(replica, now);
  }
}

void AgentSupervisor::OnFinish(Replica& replica) {
  job_finished_ = true;
  Settle(replica, Fate::kFinished);
  EndIdle(Fate::kFinished);
}

void AgentSupervisor::OnFailure(Replica& replica, Time now) {
  if (spans_nodes()) replica.state = MeetRequest::STATE_ENDED;
  const std::string what =
      replica.interrupted.empty()
          ? DescribeExit(replica)
          : absl::StrCat(replica.meeting.replica(), " was stopped, as ", replica.interrupted);
  if (job_finished_) {
    decisions_.notes.push_back(what);
    Settle(replica, Fate::kFinished);
  } else if (replica.life.instance().replaced && !spans_nodes()) {
    // A restart would take the name back. Among nodes that meet, the lighthouse decides that.
    GiveUp(replica,
           absl::AbortedError(absl::StrCat(
               what, ", since a newer process has its name; give each replica a name of its own")));
  } else if (++replica.restarts_since_progress > max_restarts_) {
    GiveUp(replica, absl::AbortedError(absl::StrCat(
                        what, ", after ", Count(max_restarts_, "restart"),
                        " with no new step committed; see its output, or raise --max-restarts")));
  } else {
    const Duration wait = replica.life.BackOff(/*blameless=*/!replica.interrupted.empty(), now);
    decisions_.notes.push_back(
        absl::StrCat(what, "; restarting it in ", base::FormatDuration(wait)));
  }
}

bool AgentSupervisor::Silent(const Replica& replica, Time now) const {
  const ReplicaLife::Instance& instance = replica.life.instance();
  const bool excused =
      instance.at_end || instance.late || instance.has_closed_a_job || instance.drained;
  return replica.life.phase() == ReplicaLife::Phase::kRunning && !excused &&
         now - replica.progressed >= stop_grace_;
}

std::optional<MeetRequest> AgentSupervisor::Request(int index, Time now) const {
  const Replica& replica = replicas_[index];
  // A replica of one node has no meeting, and asks only whether the job has finished.
  if (spans_nodes() ? replica.state == MeetRequest::STATE_UNSPECIFIED : !Silent(replica, now)) {
    return std::nullopt;
  }
  MeetRequest request;
  request.set_job(placement_.job);
  request.set_run_id(placement_.run_id);
  request.set_nodes(placement_.nodes);
  request.set_node(placement_.node);
  if (placement_.named) request.set_replica(placement_.replicas[index]);
  if (placement_.place) request.set_place(*placement_.place);
  request.set_state(replica.state);
  request.set_ticket(replica.ticket);
  *request.mutable_meeting() = replica.meeting;
  request.mutable_offer()->set_replica(placement_.replicas[index]);
  request.set_agent(id_);
  request.set_age_ms((now - born_) / std::chrono::milliseconds(1));
  request.set_has_trained(replica.highest_step > 0);
  return request;
}

void AgentSupervisor::OnAnswer(int index, const MeetRequest& asked,
                               const absl::StatusOr<MeetResponse>& answer, Time now) {
  Replica& replica = replicas_[index];
  if (asked.ticket() != replica.ticket || asked.state() != replica.state) return;
  if (!answer.ok()) return OnNoAnswer(replica, answer.status(), now);
  replica.answered = now;
  OnOrder(replica, *answer, now);
}

void AgentSupervisor::OnOrder(Replica& replica, const MeetResponse& answer, Time now) {
  const MeetResponse::Order order = answer.order();
  if (order == MeetResponse::ORDER_FINISH && Silent(replica, now)) {
    // A trainer that hangs would keep the scheduler's job open, and all its nodes idle.
    job_finished_ = true;
    replica.interrupted = absl::StrCat("the job has finished, and it has done no step for ",
                                       base::FormatDuration(stop_grace_), " (--stop-grace)");
    replica.life.Terminate(kFailureGrace, now);
  } else if (replica.state == MeetRequest::STATE_WAITING) {
    if (order == MeetResponse::ORDER_START &&
        std::cmp_less(answer.meeting().place(), placement_.nodes)) {
      replica.meeting = answer.meeting();
      replica.state = MeetRequest::STATE_RUNNING;
      NoteOnce(replica, absl::StrCat("its ", placement_.nodes, " nodes have met; this is node ",
                                     replica.meeting.place()));
      Start(replica, now);
    } else if (order == MeetResponse::ORDER_FINISH) {
      NoteOnce(replica, "the job has finished without it");
      OnFinish(replica);
    } else {
      NoteOnce(replica, answer.reason());
    }
  } else if (replica.state == MeetRequest::STATE_RUNNING) {
    const bool running = replica.life.phase() == ReplicaLife::Phase::kRunning;
    if (order != MeetResponse::ORDER_RESTART || !running) return;
    // Ranks that are already leaving may be writing a checkpoint.
    const ReplicaLife::Instance& instance = replica.life.instance();
    if (instance.drained || instance.finished) return replica.life.AwaitExits(now);
    replica.interrupted = answer.reason().empty() ? "its meeting is over" : answer.reason();
    replica.life.Terminate(kFailureGrace, now);
  } else if (replica.state == MeetRequest::STATE_DRAINED) {
    if (order == MeetResponse::ORDER_LEAVE) Settle(replica, Fate::kDrained);
    if (order != MeetResponse::ORDER_RESTART) return;
    // The drain was another node's. Staying spares this one the scheduler's back-off.
    NoteOnce(replica, answer.reason() + "; staying to start again");
    replica.state = MeetRequest::STATE_ENDED;
    replica.life.BackOff(/*blameless=*/true, now);
  }
}

void AgentSupervisor::OnNoAnswer(Replica& replica, const absl::Status& why, Time now) {
  if (replica.state == MeetRequest::STATE_DRAINED && now - replica.answered >= kDrainedPatience) {
    Settle(replica, Fate::kDrained);
  }
  // Ranks that run have their own patience with the lighthouse.
  if (replica.state != MeetRequest::STATE_WAITING) return;
  if (absl::IsUnavailable(why) && now - replica.answered < kAgentLighthouseTimeout) {
    return NoteOnce(replica, absl::StrCat("still trying to meet its other nodes: ", why.message()));
  }
  GiveUp(replica, base::Annotate(why, replica.meeting.replica() + " cannot meet its other nodes"));
}

void AgentSupervisor::GiveUp(Replica& replica, absl::Status why) {
  last_failure_ = std::move(why);
  if (replicas_.size() > 1) decisions_.notes.emplace_back(last_failure_.message());
  Settle(replica, Fate::kFailed);
}

void AgentSupervisor::Drain(Time now) {
  if (std::exchange(stopping_, true)) return;
  EndIdle(Fate::kDrained);
  for (Replica& replica : replicas_) replica.life.Terminate(stop_grace_, now);
}

void AgentSupervisor::Fail(absl::Status why, Time now) {
  if (error_.status.ok()) error_ = {std::move(why), EXIT_FAILURE};
  Drain(now);
}

void AgentSupervisor::KillStoppingReplicas(Time now) {
  for (Replica& replica : replicas_) {
    if (replica.life.phase() == ReplicaLife::Phase::kStopping) replica.life.Kill(now);
  }
}

void AgentSupervisor::EndIdle(Fate fate) {
  for (Replica& replica : replicas_) {
    const ReplicaLife::Phase phase = replica.life.phase();
    const bool idle =
        phase == ReplicaLife::Phase::kBackingOff || phase == ReplicaLife::Phase::kDone;
    if (idle && replica.fate == Fate::kOpen) Settle(replica, fate);
  }
}

void AgentSupervisor::Settle(Replica& replica, Fate fate) {
  replica.fate = fate;
  replica.life.CancelRestart();
  // A restart came too late to save the model, so its success must not hide a fault in doing so.
  if (fate == Fate::kFinished && replica.failure_at_end && error_.status.ok()) {
    error_ = *replica.failure_at_end;
  }
  // After a finish, or a drain of the whole replica, the other nodes end by themselves. They may
  // still be saving, so they must not be told that the meeting is over.
  const bool finished = fate == Fate::kFinished || replica.life.instance().finished;
  if (finished && replica.state == MeetRequest::STATE_RUNNING) {
    replica.state = MeetRequest::STATE_FINISHED;
  } else if (replica.ticket != 0 && (replica.state != MeetRequest::STATE_DRAINED || stopping_)) {
    replica.state = MeetRequest::STATE_ENDED;
  }
}

void AgentSupervisor::NoteOnce(Replica& replica, const std::string& news) {
  if (std::exchange(replica.last_news, news) == news) return;
  decisions_.notes.push_back(absl::StrCat(replica.meeting.replica(), ": ", news));
}

std::string AgentSupervisor::DescribeExit(const Replica& replica) const {
  const ReplicaLife::Instance& instance = replica.life.instance();
  const int first_rank = static_cast<int>(replica.meeting.place()) * placement_.local_ranks();
  return absl::StrCat(RankName(replica.meeting.replica(), first_rank + instance.cause_rank,
                               placement_.ranks_per_replica),
                      " ", instance.cause.ToString());
}

Decisions AgentSupervisor::TakeDecisions() { return std::exchange(decisions_, {}); }

bool AgentSupervisor::done() const {
  return std::ranges::count(replicas_, Fate::kOpen, &Replica::fate) == 0;
}

RunResult AgentSupervisor::result() const {
  const auto any = [&](Fate fate) {
    return std::ranges::count(replicas_, fate, &Replica::fate) > 0;
  };
  if (!error_.status.ok()) return error_;
  if (any(Fate::kFinished)) return {absl::OkStatus(), EXIT_SUCCESS};
  if (!any(Fate::kDrained)) return {last_failure_, EXIT_FAILURE};
  return {absl::CancelledError("drained before the end of training"), kDrainedCode};
}

}  // namespace lightship::launcher
