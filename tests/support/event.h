#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "lib/base/clock.h"

namespace lightship::test {

// One thing that a test trainer did, with its state just afterwards.
struct Event {
  enum class Kind : uint8_t {
    kConnected,
    kBegan,      // StartStep returned true.
    kReduced,    // The lane's allreduce ended. `text` has its error.
    kCommitted,  // The step was committed, and its update applied.
    kAborted,    // `text` says why.
    kCued,       // A cue is about to be acted on.
    kLeft,       // `text` is the outcome.
    kFailed,     // `text` is the status.
  };

  Kind kind = Kind::kConnected;
  Time time;  // The monotonic clock is the same in all processes.
  std::string replica;
  int rank = 0;
  uint64_t seed = 0;  // Of its initial weights. A Job gives each start of a replica its own.
  int64_t epoch = 0;
  int64_t step = 0;  // From kBegan to the verdict, the step that is attempted.
  int participants = 0;
  bool contributing = false;
  bool primary = false;
  bool partial = false;  // It follows the step with state that is still arriving.
  std::vector<int64_t> batches;
  uint64_t hash = 0;  // `hash` and `probe` are HashOf and ProbeOf the rank's shard.
  double probe = 0;
  int64_t counter = 0;  // What all its counters hold, or -1 if they differ.
  std::string text;

  // One line of name=value pairs.
  std::string ToString() const;

  // Reads what ToString wrote. Returns nothing for any other line.
  static std::optional<Event> Parse(const std::string& line);
};

// For GoogleTest.
inline void PrintTo(const Event& event, std::ostream* out) { *out << event.ToString(); }

}  // namespace lightship::test
