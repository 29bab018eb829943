#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "lib/base/clock.h"

namespace lightship::protocol {

struct LighthouseConfig {
  // Where ranks can reach this lighthouse. Standbys pass it on.
  std::string address;
  // Names what only one live process can hold, such as a machine and a port. A lighthouse that
  // starts in the leader's seat takes over at once. Empty means none.
  std::string seat;
  // How often the driver calls Tick. Longer gaps are pauses, which count against nobody.
  Duration tick = std::chrono::milliseconds(20);
  // How long a standby waits for a silent leader.
  Duration lease = std::chrono::seconds(2);
  // How long a new lineage waits for one more replica to arrive.
  Duration gather = std::chrono::milliseconds(500);
  // Each rank gets a Quorum message of its own. Ranks beyond this many get theirs at the next
  // ticks, so that the first messages are on their way meanwhile, and other jobs are not held up.
  size_t answers_at_once = 1024;
  // Uniform 64-bit numbers, for identifiers and secrets.
  std::function<uint64_t()> random;
  // Milliseconds since 1970, to date a job's finish. No rule depends on it.
  std::function<int64_t()> unix_ms = [] { return 0; };
};

}  // namespace lightship::protocol
