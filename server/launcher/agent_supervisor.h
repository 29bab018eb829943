#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lightship/v1/agent.pb.h"
#include "server/launcher/exit.h"
#include "server/launcher/options.h"
#include "server/launcher/placement.h"
#include "server/launcher/replica_life.h"

namespace lightship::launcher {

// How often an agent restarts a replica that commits no new step, unless --max-restarts is given.
inline constexpr int kAgentRestarts = 10;
// How long an agent whose ranks cannot start waits for a lighthouse.
inline constexpr Duration kAgentLighthouseTimeout = std::chrono::minutes(10);

// Decides, for `lightship run --address`, when this node's ranks start and stop, and what to tell
// the scheduler in the end. It has no process or clock: the driver feeds it inputs, carries out the
// decisions, and puts its requests to the lighthouse.
//
// The job has other nodes, so one replica's end never stops another.
class AgentSupervisor {
 public:
  AgentSupervisor(const RunOptions& options, NodePlacement placement,
                  std::function<uint64_t()> random, Time now);
  AgentSupervisor(const AgentSupervisor&) = delete;
  AgentSupervisor& operator=(const AgentSupervisor&) = delete;

  void Tick(Time now);
  void OnReport(int index, const protocol::AgentReport& report, Time now);
  void OnExit(int index, int rank, Exit exit, Time now);
  // Nothing is left of the replica: no rank, and nothing in the ranks' process groups.
  void OnGone(int index, Time now);

  // What to keep asking the lighthouse for a replica, if anything. The driver adds the host and the
  // port to the offer.
  std::optional<v1::MeetRequest> Request(int index, Time now) const;
  void OnAnswer(int index, const v1::MeetRequest& asked,
                const absl::StatusOr<v1::MeetResponse>& answer, Time now);

  // The scheduler wants the node back. The ranks get SIGTERM, and so drain.
  void Drain(Time now);
  // Ends the run with an error. The first reason stands.
  void Fail(absl::Status why, Time now);
  // Sends SIGKILL to the replicas that are still in their grace period.
  void KillStoppingReplicas(Time now);

  Decisions TakeDecisions();

  // The replica's name and this node's place in it, for its latest start.
  const v1::Meeting& meeting(int replica) const { return replicas_[replica].meeting; }
  bool stopping() const { return stopping_; }
  bool done() const;
  // Once done(): 0 only if training has finished, kDrainedCode after a drain, kFailedAtEndCode, or
  // otherwise 1.
  RunResult result() const;

 private:
  // What has become of a replica that is not started again.
  enum class Fate : uint8_t { kOpen, kFinished, kDrained, kFailed };

  struct Replica {
    ReplicaLife life;
    v1::Meeting meeting;
    // What the lighthouse is told, under this ticket. Unspecified before its first wait.
    v1::MeetRequest::State state = v1::MeetRequest::STATE_UNSPECIFIED;
    uint64_t ticket = 0;
    Time answered;
    std::string last_news;    // Of the wait, so that each piece is noted once.
    std::string interrupted;  // Why the lighthouse had its ranks ended, if it did.
    Time progressed;          // Its latest start or commit.
    // How its ranks failed after what may have been the last step, unless they have trained since.
    std::optional<RunResult> failure_at_end;
    uint64_t highest_step = 0;
    int restarts_since_progress = 0;
    Fate fate = Fate::kOpen;
  };

  void Start(Replica& replica, Time now);
  void OnOrder(Replica& replica, const v1::MeetResponse& answer, Time now);
  void OnNoAnswer(Replica& replica, const absl::Status& why, Time now);
  void OnFinish(Replica& replica);
  void OnFailure(Replica& replica, Time now);
  // It runs, but has for long given no sign of training or of having ended its loop.
  bool Silent(const Replica& replica, Time now) const;
  void GiveUp(Replica& replica, absl::Status why);
  // Ends the replicas that have no process.
  void EndIdle(Fate fate);
  void Settle(Replica& replica, Fate fate);
  void NoteOnce(Replica& replica, const std::string& news);
  std::string DescribeExit(const Replica& replica) const;
  bool spans_nodes() const { return placement_.nodes > 1; }

  const NodePlacement placement_;
  const int max_restarts_;
  const Duration stop_grace_;
  const std::function<uint64_t()> random_;
  const uint64_t id_;
  const Time born_;
  Decisions decisions_;
  std::vector<Replica> replicas_;
  bool stopping_ = false;
  bool job_finished_ = false;
  RunResult error_;            // Fails the run whatever else happens.
  absl::Status last_failure_;  // Of a replica that was given up.
};

}  // namespace lightship::launcher
