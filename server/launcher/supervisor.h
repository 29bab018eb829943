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

namespace lightship::launcher {

// The wait before a restart doubles from the first to the longest, and starts over once a replica
// has lived for as long as the longest.
inline constexpr Duration kFirstBackOff = std::chrono::milliseconds(100);
inline constexpr Duration kLongestBackOff = std::chrono::seconds(10);
// How long the rest of a replica has to say what went wrong, once one rank has failed.
inline constexpr Duration kFailureGrace = std::chrono::seconds(1);
// How long to wait for a process to end after SIGKILL. One that is stuck in a driver never does.
inline constexpr Duration kKillTimeout = std::chrono::seconds(30);
// This many failures of one replica, with no new step and nobody training, fail the run.
inline constexpr int kCrashLoopFailures = 5;

// What to do to all the ranks of one replica.
struct Action {
  enum class Kind : uint8_t { kStart, kTerminate, kKill };
  Kind kind = Kind::kStart;
  int replica = 0;
};

struct Decisions {
  std::vector<Action> actions;
  std::vector<std::string> notes;  // For the user, one line each.
};

// Decides when replicas start and stop, and how the run ends. It has no process or clock: the
// driver feeds it inputs and carries out the decisions.
class Supervisor {
 public:
  enum class Phase : uint8_t { kBackingOff, kRunning, kStopping, kDone };

  explicit Supervisor(const RunOptions& options);

  // Call often, with the lighthouse's latest view.
  void Tick(const protocol::JobStatus& job, Time now);
  void OnEvent(const protocol::Event& event, Time now);
  void OnExit(int replica, int rank, Exit exit, Time now);
  // Nothing is left of the replica: no rank, and nothing in the ranks' process groups.
  void OnGone(int replica, Time now);

  // Ends the run. The first reason stands.
  void Stop(absl::Status why, Time now);
  // Sends SIGKILL to the replicas that are still in their grace period.
  void KillStoppingReplicas(Time now);

  // The running replicas that have the latest state.
  std::vector<int> Holders() const;
  // Kills a running replica on purpose. This does not count as one of its failures.
  void Kill(int replica, Time now);

  Decisions TakeDecisions();

  Phase phase(int replica) const { return replicas_[replica].phase; }
  int restarts() const { return restarts_; }
  bool stopping() const { return stopping_; }
  bool done() const;
  // How the run went, once done().
  absl::Status result() const;

 private:
  // One run of a replica, from its start until none of its processes is left.
  struct Instance {
    Time began;
    uint64_t epoch = 0;  // The job's epoch at the start.
    int exits = 0;
    // The exit that explains why it ended, and that rank's index. It is a success only if every
    // rank succeeded.
    Exit cause;
    int cause_rank = 0;
    bool victim = false;
    bool sent_kill = false;
  };

  struct Replica {
    Phase phase = Phase::kBackingOff;
    // When to start it, or when to stop waiting for it to end.
    Time deadline = Time::min();
    Instance instance;
    Duration back_off = kFirstBackOff;
    int starts = 0;
    int failures = 0;
    int failures_since_progress = 0;
  };

  void Start(int index, Time now);
  void Terminate(int index, Duration grace, Time now);
  void SendKill(int index, Time now);
  void OnDeadline(int index, Time now);
  void OnFailure(int index, Time now);
  void BackOff(int index, Time now);
  void CancelRestarts();
  bool SomebodyTrains() const;

  RunOptions options_;
  std::vector<Replica> replicas_;
  protocol::JobStatus job_;
  uint64_t highest_step_ = 0;
  bool job_finished_ = false;
  bool stopping_ = false;
  bool any_succeeded_ = false;
  int restarts_ = 0;
  absl::Status error_;
  Decisions decisions_;
};

// What the lighthouse reports for the launcher's replica with this index.
protocol::ReplicaStatus StatusOf(const protocol::JobStatus& job, int replica);

}  // namespace lightship::launcher
