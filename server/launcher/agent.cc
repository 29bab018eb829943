#include "server/launcher/agent.h"

#include <poll.h>

#include <csignal>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/advertise.h"
#include "server/launcher/agent_supervisor.h"
#include "server/launcher/output.h"
#include "server/launcher/replica_processes.h"
#include "server/launcher/report.h"
#include "server/launcher/signals.h"

namespace lightship::launcher {
namespace {

constexpr int kAgentTickMilliseconds = 50;

// The agent's main loop. It connects the supervisor, which does no I/O, to the processes, the
// lighthouse and the output.
class Agent {
 public:
  Agent(const RunOptions& options, const NodePlacement& placement, const MeetCall& meet,
        Signals& signals, Output& output, ReplicaProcesses& processes)
      : options_(options),
        placement_(placement),
        signals_(signals),
        output_(output),
        processes_(processes),
        supervisor_(options, placement, base::RandomId, Clock::now()),
        link_(meet) {}

  RunResult Run() {
    Introduce();
    for (Turn(); !supervisor_.done(); Turn()) Wait();
    link_.Close();
    output_.Flush(signals_, supervisor_.stopping());
    RunResult result = supervisor_.result();
    if (interrupted_ && !result.status.ok()) result.exit_code = kSignalledCode + SIGINT;
    return result;
  }

 private:
  void Introduce() {
    output_.Note(absl::StrCat("running ", Count(placement_.local_ranks(), "rank"), " of ",
                              base::ListOf(placement_.replicas), " in job ", placement_.job,
                              ", with the lighthouse at ", *options_.address));
    if (!placement_.run_id.empty()) return;
    output_.Note(
        "without LIGHTSHIP_RUN_ID, a replica that starts after the job's end trains afresh; set "
        "it, the same on all nodes and new for each run");
  }

  void Turn() {
    HandleSignals();
    if (!output_.full()) processes_.ForwardOutput();
    processes_.ReportTo(supervisor_);
    for (const MeetingLink::Answer& answer : link_.TakeAnswers()) {
      if (!answer.asked.offer().host().empty()) host_ = answer.asked.offer().host();
      supervisor_.OnAnswer(answer.replica, answer.asked, answer.response, Clock::now());
    }
    supervisor_.Tick(Clock::now());
    CarryOutDecisions();
    for (int i = 0; i < options_.replicas; ++i) {
      if (processes_.Gone(i)) supervisor_.OnGone(i, Clock::now());
    }
    CarryOutDecisions();
    AskLighthouse();
    FailIf(output_.Write());
  }

  void Wait() {
    std::vector<pollfd> interests = {{.fd = signals_.fd(), .events = POLLIN}, output_.Interest()};
    processes_.AddInterests(interests, /*output=*/!output_.full());
    poll(interests.data(), interests.size(), kAgentTickMilliseconds);
  }

  // A scheduler may send SIGTERM more than once, so only Ctrl-C cuts the grace short.
  void HandleSignals() {
    while (const std::optional<int> signal = signals_.NextStop()) {
      interrupted_ = interrupted_ || *signal == SIGINT;
      if (!supervisor_.stopping()) {
        output_.Note(absl::StrCat(SignalName(*signal), ": draining; the ranks have ",
                                  base::FormatDuration(options_.stop_grace)));
        supervisor_.Drain(Clock::now());
      } else if (*signal == SIGINT) {
        supervisor_.KillStoppingReplicas(Clock::now());
      }
    }
  }

  void AskLighthouse() {
    for (int i = 0; i < options_.replicas; ++i) {
      std::optional<v1::MeetRequest> request = supervisor_.Request(i, Clock::now());
      if (request && request->state() == v1::MeetRequest::STATE_WAITING) {
        const absl::StatusOr<uint16_t> port = processes_.ReservePort(i);
        FailIf(port.status());
        request->mutable_offer()->set_port(port.value_or(0));
      }
      link_.Ask(i, std::move(request));
    }
  }

  void CarryOutDecisions() {
    const Decisions decisions = supervisor_.TakeDecisions();
    for (const std::string& note : decisions.notes) output_.Note(note);
    for (const auto& [kind, replica] : decisions.actions) {
      if (kind != Action::Kind::kStart) {
        processes_.End(replica, kind);
      } else if (!supervisor_.stopping()) {
        FailIf(processes_.Start(replica, PlacementOf(replica)));
      }
    }
  }

  Placement PlacementOf(int replica) const {
    const v1::Meeting& meeting = supervisor_.meeting(replica);
    Placement placement = {
        .lighthouse = *options_.address,
        .job = placement_.job,
        .run_id = placement_.run_id,
        .replica = meeting.replica(),
        .ranks_per_replica = placement_.ranks_per_replica,
        .node = static_cast<int>(meeting.place()),
        .nodes = placement_.nodes,
        .on_one_machine = false,
    };
    if (placement_.nodes > 1) {
      placement.master_host = meeting.host();
      placement.master_port = static_cast<uint16_t>(meeting.port());
      placement.interface = net::InterfaceOf(host_);
    }
    return placement;
  }

  void FailIf(const absl::Status& status) {
    if (!status.ok()) supervisor_.Fail(status, Clock::now());
  }

  const RunOptions& options_;
  const NodePlacement& placement_;
  Signals& signals_;
  Output& output_;
  ReplicaProcesses& processes_;
  AgentSupervisor supervisor_;
  MeetingLink link_;
  std::string host_;  // At which the replica's other nodes reach this one.
  bool interrupted_ = false;
};

absl::StatusOr<RunResult> LaunchAgent(const RunOptions& options, const NodePlacement& placement,
                                      const MeetCall& meet) {
  ASSIGN_OR_RETURN(Signals signals, Signals::Capture());
  ASSIGN_OR_RETURN(LogFile log, LogFile::Create(options.log));
  // There is no panel, since this node sees only a part of the job.
  Output output({.live = false, .colour = Console::Style().colour}, std::move(log));
  ASSIGN_OR_RETURN(const auto processes,
                   ReplicaProcesses::Create(options, placement.local_ranks(), output.display()));
  return Agent(options, placement, meet, signals, output, *processes).Run();
}

}  // namespace

RunResult RunAgent(const RunOptions& options, const NodePlacement& placement,
                   const MeetCall& meet) {
  const absl::StatusOr<RunResult> result = LaunchAgent(options, placement, meet);
  return result.ok() ? *result : RunResult{result.status(), EXIT_FAILURE};
}

}  // namespace lightship::launcher
