#include "server/launcher/kill_schedule.h"

#include <limits>

namespace lightship::launcher {

KillSchedule::KillSchedule(const RunOptions& options)
    : period_(options.kill_every),
      until_step_(options.kill_until_step.value_or(std::numeric_limits<int64_t>::max())),
      random_(options.seed) {}

std::optional<int> KillSchedule::Pick(const std::vector<int>& holders, uint64_t step, Time now) {
  if (!period_ || step == last_step_ || step >= until_step_) return std::nullopt;
  if (!due_) due_ = now + *period_;
  if (now < *due_ || holders.size() < 2) return std::nullopt;
  due_ = now + *period_;
  last_step_ = step;
  // std::uniform_int_distribution would give different results with different standard libraries.
  return holders[random_() % holders.size()];
}

}  // namespace lightship::launcher
