#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/protocol/common/agent_report.h"
#include "server/launcher/exit.h"

namespace lightship::launcher {

// The wait before a restart doubles from the first to the longest, and starts over once a replica
// has lived for as long as the longest.
inline constexpr Duration kFirstBackOff = std::chrono::milliseconds(100);
inline constexpr Duration kLongestBackOff = std::chrono::seconds(10);
// How long the rest of a replica has to say what went wrong, once one rank has failed.
inline constexpr Duration kFailureGrace = std::chrono::seconds(1);
// How long to wait for a process to end after SIGKILL. One that is stuck in a driver never does.
inline constexpr Duration kKillTimeout = std::chrono::seconds(30);

// What to do to all the ranks that one replica has on this machine.
struct Action {
  enum class Kind : uint8_t { kStart, kTerminate, kKill };
  Kind kind = Kind::kStart;
  int replica = 0;
};

struct Decisions {
  std::vector<Action> actions;
  std::vector<std::string> notes;  // For the user, one line each.
};

// Follows the processes that one replica has on this machine, from each start until none is left,
// and ends them all once one has failed. Its owner decides whether they start again.
class ReplicaLife {
 public:
  enum class Phase : uint8_t { kBackingOff, kRunning, kStopping, kDone };

  // One run of the replica.
  struct Instance {
    Time began;
    int exits = 0;
    // The exit that explains why it ended, and that rank's index on this machine. It is a success
    // only if every rank succeeded. An exit with 0 after a drain counts as one with kDrainedCode.
    Exit cause;
    int cause_rank = 0;
    // What its ranks have said. A drain that only followed from ending them does not count.
    bool drained = false;
    bool at_end = false;
    bool finished = false;
    bool late = false;
    bool has_closed_a_job = false;  // Unlike `finished`, this lasts if it goes on to another.
    bool replaced = false;
    bool sent_kill = false;
  };

  // Actions are added to `decisions`, which must outlive this. It starts out due.
  ReplicaLife(int index, int ranks, Duration stop_grace, Decisions& decisions);

  Phase phase() const { return phase_; }
  const Instance& instance() const { return instance_; }
  // Its back-off is over.
  bool due(Time now) const { return phase_ == Phase::kBackingOff && now >= deadline_; }

  void Start(Time now);
  void OnReport(protocol::AgentReport::Kind kind);
  void OnExit(int rank, Exit exit, Time now);
  // Sends the signals that are due. True if a process has outlived SIGKILL, and is to count as
  // gone.
  bool Tick(Time now);
  // Nothing is left of its processes. False if they were not expected to end, or this is known.
  bool OnGone();

  // Leaves ranks that are on their way out to end by themselves, but only for the stop grace.
  void AwaitExits(Time now);
  // SIGTERM now, and SIGKILL after `grace`. Only for a replica that runs.
  void Terminate(Duration grace, Time now);
  void Kill(Time now);

  // Has a replica that is done start again, and returns the wait. A `blameless` one waits least.
  Duration BackOff(bool blameless, Time now);
  void CancelRestart();

 private:
  int index_;
  int ranks_;
  Duration stop_grace_;
  Decisions* decisions_;
  Phase phase_ = Phase::kBackingOff;
  // When to start it, or when to stop waiting for it to end.
  Time deadline_ = Time::min();
  Instance instance_;
  Duration back_off_ = kFirstBackOff;
};

}  // namespace lightship::launcher
