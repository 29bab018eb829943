#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "lib/base/clock.h"
#include "server/launcher/options.h"

namespace lightship::launcher {

// Chooses when --kill-every kills, and which replica.
class KillSchedule {
 public:
  explicit KillSchedule(const RunOptions& options);

  // The replica to kill now, if any. The clock starts at the first commit. A kill that is due
  // waits until the job has moved on from the last one, and until another holder would be left.
  std::optional<int> Pick(const std::vector<int>& holders, uint64_t step, Time now);

 private:
  std::optional<Duration> period_;
  uint64_t until_step_;
  std::mt19937_64 random_;
  std::optional<Time> due_;
  uint64_t last_step_ = 0;
};

}  // namespace lightship::launcher
