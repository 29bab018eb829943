#pragma once

#include <cstdlib>

#include "lib/base/clock.h"

namespace lightship::test {

// Picks the duration of a case that takes minutes: `real` if LIGHTSHIP_TEST_FULL_LENGTH is set, and
// otherwise `scaled`.
inline Duration Lasting(Duration real, Duration scaled) {
  return std::getenv("LIGHTSHIP_TEST_FULL_LENGTH") != nullptr ? real : scaled;
}

}  // namespace lightship::test
