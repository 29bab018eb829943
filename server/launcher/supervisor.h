#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"
#include "server/launcher/exit.h"
#include "server/launcher/options.h"
#include "server/launcher/replica_life.h"

namespace lightship::launcher {

// This many failures of one replica, with no new step and nobody training, fail the run.
inline constexpr int kCrashLoopFailures = 5;

// Decides when the replicas of a run on one machine start and stop, and how it ends. It has no
// process or clock: the driver feeds it inputs and carries out the decisions.
class Supervisor {
 public:
  using Phase = ReplicaLife::Phase;

  explicit Supervisor(const RunOptions& options);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // Call often, with the lighthouse's latest view.
  void Tick(const protocol::JobStatus& job, Time now);
  void OnEvent(const protocol::Event& event, Time now);
  void OnReport(int replica, const protocol::AgentReport& report, Time now);
  void OnExit(int replica, int rank, Exit exit, Time now);
  // Nothing is left of the replica: no rank, and nothing in the ranks' process groups.
  void OnGone(int index, Time now);

  // Ends the run. The first reason stands.
  void Stop(absl::Status why, Time now);
  // Sends SIGKILL to the replicas that are still in their grace period.
  void KillStoppingReplicas(Time now);

  // The running replicas that have the latest state.
  std::vector<int> Holders() const;
  // Kills a running replica on purpose. This does not count as one of its failures.
  void Kill(int replica, Time now);

  Decisions TakeDecisions();

  Phase phase(int replica) const { return replicas_[replica].life.phase(); }
  int restarts() const { return restarts_; }
  bool stopping() const { return stopping_; }
  bool done() const;
  // How the run went, once done().
  absl::Status result() const;

 private:
  struct Replica {
    ReplicaLife life;
    uint64_t epoch = 0;   // The job's epoch at its latest start.
    bool victim = false;  // It has been killed on purpose since then.
    int starts = 0;
    int failures = 0;
    int failures_since_progress = 0;
  };

  void Start(int index, Time now);
  void OnFailure(int index, Time now);
  void CancelRestarts();
  bool SomebodyTrains() const;

  RunOptions options_;
  Decisions decisions_;
  std::vector<Replica> replicas_;
  protocol::JobStatus job_;
  uint64_t highest_step_ = 0;
  bool job_finished_ = false;
  bool stopping_ = false;
  bool any_succeeded_ = false;
  int restarts_ = 0;
  absl::Status error_;
};

// What the lighthouse reports for the launcher's replica with this index.
protocol::ReplicaStatus StatusOf(const protocol::JobStatus& job, int replica);

}  // namespace lightship::launcher
