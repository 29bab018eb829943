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
  // This lighthouse's machine and port, or empty. If the leader record has the same seat, that
  // leader must be dead, so this lighthouse takes over without waiting for the lease.
  std::string seat;
  // How often the driver calls Tick. A much longer gap means that this process was frozen, and
  // that time counts towards no rank's timeout.
  Duration tick = std::chrono::milliseconds(20);
  // How long a standby waits for a silent leader.
  Duration lease = std::chrono::seconds(2);
  // How long a new lineage waits for one more replica to arrive.
  Duration gather = std::chrono::milliseconds(500);
  // Quorum messages or link tests beyond this many are sent at the next ticks, so that the first
  // are on their way meanwhile, and other jobs are not held up.
  size_t answers_at_once = 1024;
  // The store takes no encoded job record that is longer than this. 0 means that there is no limit.
  size_t max_record_bytes = 0;
  // Of an epoch with more ranks than this, the store gets only a few bytes for each.
  size_t most_ranks_stored_whole = 8192;
  // Uniform 64-bit numbers, for identifiers and secrets.
  std::function<uint64_t()> random;
  // Milliseconds since 1970, to date records and their events. No rule depends on it.
  std::function<int64_t()> unix_ms = [] { return 0; };
};

}  // namespace lightship::protocol
