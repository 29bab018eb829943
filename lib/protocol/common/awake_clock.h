#pragma once

#include <algorithm>

#include "lib/base/clock.h"

namespace lightship::protocol {

// A clock that stands nearly still while its process is frozen, so that the process does not take
// its own pause for the silence of others. It must be advanced at least every `longest_gap`.
class AwakeClock {
 public:
  AwakeClock(Time now, Duration longest_gap) : real_(now), awake_(now), longest_gap_(longest_gap) {}

  // Returns the real time since the last call.
  Duration Advance(Time now) {
    const Duration gap = std::max(now - real_, Duration::zero());
    real_ += gap;
    awake_ += std::min(gap, longest_gap_);
    return gap;
  }

  Time now() const { return awake_; }

 private:
  Time real_;
  Time awake_;
  Duration longest_gap_;
};

}  // namespace lightship::protocol
