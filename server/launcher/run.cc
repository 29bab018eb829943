#include "server/launcher/run.h"

#include <poll.h>

#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "server/launcher/kill_schedule.h"
#include "server/launcher/output.h"
#include "server/launcher/replica_processes.h"
#include "server/launcher/report.h"
#include "server/launcher/run_stats.h"
#include "server/launcher/signals.h"
#include "server/launcher/supervisor.h"
#include "server/lighthouse/server.h"

namespace lightship::launcher {
namespace {

// Commits do not wake the loop, so a kill falls anywhere in a step.
constexpr int kTickMilliseconds = 25;

// Carries events from the lighthouse's thread to the loop, with the times at which they happened.
class EventQueue {
 public:
  struct Entry {
    protocol::Event event;
    Time at;
  };

  void Push(const protocol::Event& event) {
    // This limit is reached only if the loop is stuck. The event that ends the job is never
    // dropped.
    constexpr size_t kMostEntries = 1 << 16;
    using Kind = protocol::Event::Kind;
    const bool vital = event.kind == Kind::kFinished || event.kind == Kind::kFailed;
    const base::MutexLock lock(mutex_);
    if (vital || entries_.size() < kMostEntries) entries_.push_back({event, Clock::now()});
  }

  std::vector<Entry> Take() {
    const base::MutexLock lock(mutex_);
    return std::exchange(entries_, {});
  }

 private:
  base::Mutex mutex_;
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

// The launcher's main loop. It connects the supervisor and the display, which do no I/O, to the
// processes, the lighthouse and the terminal.
class Launcher {
 public:
  Launcher(const RunOptions& options, Signals& signals, EventQueue& events,
           const server::LighthouseServer& lighthouse, Output& output, ReplicaProcesses& processes)
      : options_(options),
        signals_(signals),
        events_(events),
        lighthouse_(lighthouse),
        output_(output),
        processes_(processes),
        supervisor_(options),
        kills_(options) {}

  RunResult Run() {
    Introduce();
    for (Turn(); !supervisor_.done(); Turn()) Wait();
    const absl::Status status = supervisor_.result();
    output_.display().Finish(SummaryLines({.succeeded = status.ok(),
                                           .steps = job_.step,
                                           .elapsed = Clock::now() - start_,
                                           .typical_step = stats_.TypicalStep(),
                                           .restarts = supervisor_.restarts(),
                                           .costs = stats_.costs()}),
                             Clock::now());
    output_.Flush(signals_, /*stopped=*/stop_signal_ != 0);
    if (status.ok()) return {};
    return {status, stop_signal_ != 0 ? kSignalledCode + stop_signal_ : EXIT_FAILURE};
  }

 private:
  void Introduce() {
    const int ranks = options_.ranks_per_replica.value_or(1);
    output_.Note(absl::StrCat("starting ", Count(options_.replicas, "replica"),
                              ranks > 1 ? absl::StrCat(" of ", ranks, " ranks") : "",
                              ", with the lighthouse at ", lighthouse_.address()));
    if (!lighthouse_.url().empty()) output_.Note("the dashboard is at " + lighthouse_.url());
    if (!options_.kill_every) return;
    output_.Note(
        options_.replicas == 1
            ? "--kill-every will kill nothing: the only replica has the only copy of the state"
            : absl::StrCat("killing one every ", base::FormatDuration(*options_.kill_every),
                           " (--seed ", options_.seed, ")"));
  }

  void Turn() {
    HandleSignals();
    if (!output_.full()) processes_.ForwardOutput();
    processes_.ReportTo(supervisor_);
    // Poll after collecting the exits and before the supervisor judges them, so that it knows of
    // every event that led up to them.
    PollLighthouse();
    supervisor_.Tick(job_, Clock::now());
    MaybeKill();
    CarryOutDecisions();
    for (int i = 0; i < options_.replicas; ++i) {
      if (processes_.Gone(i)) supervisor_.OnGone(i, Clock::now());
    }
    CarryOutDecisions();
    Draw();
  }

  void Wait() {
    std::vector<pollfd> interests = {{.fd = signals_.fd(), .events = POLLIN}, output_.Interest()};
    processes_.AddInterests(interests, /*output=*/!output_.full());
    poll(interests.data(), interests.size(), kTickMilliseconds);
  }

  void HandleSignals() {
    while (const std::optional<int> signal = signals_.NextStop()) {
      if (supervisor_.stopping()) {
        supervisor_.KillStoppingReplicas(Clock::now());
        continue;
      }
      stop_signal_ = *signal;
      output_.Note(absl::StrCat("stopping the replicas; they have ",
                                base::FormatDuration(options_.stop_grace),
                                ", or until a second signal"));
      supervisor_.Stop(absl::CancelledError("stopped by " + SignalName(*signal)), Clock::now());
    }
  }

  void PollLighthouse() {
    std::vector<protocol::JobStatus> jobs = lighthouse_.Status();
    for (const auto& [event, at] : events_.Take()) {
      // The trainer may name its job itself, whatever the environment says.
      if (event.kind == protocol::Event::Kind::kFormed) job_.id = event.job;
      if (const auto note = NoteFor(event); note && !stats_.FollowsFromKill(event)) {
        output_.Note(*note, at);
      }
      supervisor_.OnEvent(event, Clock::now());
      stats_.OnEvent(event, at);
      for (const std::string& note : stats_.TakeNotes()) output_.Note(note, at);
    }
    for (protocol::JobStatus& job : jobs) {
      if (jobs.size() == 1 || job.id == job_.id) job_ = std::move(job);
    }
  }

  void MaybeKill() {
    const Time now = Clock::now();
    const std::optional<int> victim = kills_.Pick(supervisor_.Holders(), job_.step, now);
    if (!victim) return;
    supervisor_.Kill(*victim, now);
    stats_.OnKill(ReplicaName(*victim), now);
    output_.Note(absl::StrCat("killed ", ReplicaName(*victim), " at step ", job_.step));
  }

  void CarryOutDecisions() {
    const Decisions decisions = supervisor_.TakeDecisions();
    for (const std::string& note : decisions.notes) output_.Note(note);
    for (const auto& [kind, replica] : decisions.actions) {
      if (kind != Action::Kind::kStart) {
        processes_.End(replica, kind);
      } else if (!supervisor_.stopping()) {
        StopIfFailed(processes_.Start(
            replica, {.lighthouse = lighthouse_.address(),
                      .run_id = run_id_,
                      .replica = ReplicaName(replica),
                      .ranks_per_replica = options_.ranks_per_replica.value_or(1)}));
      }
    }
  }

  void Draw() {
    Progress progress = {.step = job_.step,
                         .steps_per_second = stats_.StepsPerSecond(Clock::now()),
                         .kills = stats_.costs().kills};
    if (const auto loss = job_.metrics.find("loss"); loss != job_.metrics.end()) {
      progress.loss = loss->second;
    }
    for (int i = 0; i < options_.replicas; ++i) {
      progress.replicas.push_back(ViewOf(i, supervisor_.phase(i), StatusOf(job_, i)));
    }
    if (!output_.full()) output_.display().Update(progress, Clock::now());
    StopIfFailed(output_.Write());
  }

  void StopIfFailed(const absl::Status& status) {
    if (!status.ok()) supervisor_.Stop(status, Clock::now());
  }

  const RunOptions& options_;
  Signals& signals_;
  EventQueue& events_;
  const server::LighthouseServer& lighthouse_;
  Output& output_;
  ReplicaProcesses& processes_;
  const std::string run_id_ = RandomName();
  const Time start_ = Clock::now();
  Supervisor supervisor_;
  KillSchedule kills_;
  RunStats stats_;
  protocol::JobStatus job_;
  int stop_signal_ = 0;
};

absl::StatusOr<RunResult> Launch(const RunOptions& options) {
  RETURN_IF_ERROR(options.Validate());
  ASSIGN_OR_RETURN(Signals signals, Signals::Capture());
  ASSIGN_OR_RETURN(LogFile log, LogFile::Create(options.log));
  EventQueue events;
  ASSIGN_OR_RETURN(const auto lighthouse,
                   server::LighthouseServer::Start(
                       {.log_events = false,
                        .on_event = [&](const protocol::Event& event) { events.Push(event); },
                        .http = options.http}));
  Output output(Console::Style(), std::move(log));
  ASSIGN_OR_RETURN(
      const auto processes,
      ReplicaProcesses::Create(options, options.ranks_per_replica.value_or(1), output.display()));
  return Launcher(options, signals, events, *lighthouse, output, *processes).Run();
}

}  // namespace

RunResult Run(const RunOptions& options) {
  const absl::StatusOr<RunResult> result = Launch(options);
  return result.ok() ? *result : RunResult{result.status(), EXIT_FAILURE};
}

}  // namespace lightship::launcher
