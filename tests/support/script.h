#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <limits>
#include <string>
#include <vector>

namespace lightship::test {

// Places in the test trainer's loop.
enum class Point : uint8_t {
  kBeforeStart,  // Between steps.
  kStarted,      // It has the quorum and any heal, and has issued no collective.
  kInAllreduce,  // It has issued the lane's allreduce.
  kBeforeVote,
};

enum class Action : uint8_t {
  kNothing,
  kPause,  // Until told to resume. Heartbeats go on.
  kVeto,
  kDrain,
  kExtendDeadline,  // By an hour.
  kSave,            // Writes the checkpoint. Only between steps.
  kKill,            // SIGKILL. Only for a process.
  kFreeze,          // SIGSTOP. Only for a process.
};

// Tells the test trainer to take an action at a point in its loop. Cues are acted on once each, in
// the order given.
struct Cue {
  Point point = Point::kBeforeStart;
  Action action = Action::kNothing;
  int64_t step = 0;  // The earliest step at which to act.

  std::string ToCommand() const;
};

// What a test trainer is to do. It reads this as lines of commands, at its start and as it runs.
struct Script {
  // By default it trains until one trainer of the job gets the command "finish".
  int64_t steps = std::numeric_limits<int64_t>::max();
  size_t shard_size = 8;
  // State besides the weights. Each is set to the step number, so that a torn heal shows.
  size_t counters = 16;
  // Stands in for computing, and keeps an endless job from taking a whole core.
  std::chrono::microseconds step_time{2000};
  uint64_t seed = 0;
  // A file, which is loaded at the start if it exists.
  std::string checkpoint;
  std::deque<Cue> cues;

  // Returns the script as commands, of which the last is "start".
  std::vector<std::string> ToCommands() const;

  // Applies one command of a script or of a cue. Throws for anything else.
  void Apply(const std::string& command);
};

}  // namespace lightship::test
