#pragma once

#include <cstdlib>

#include "lib/base/clock.h"

namespace lightship::test {

// For a case that takes minutes: the real time if LIGHTSHIP_TEST_FULL_LENGTH is set.
inline Duration Lasting(Duration real, Duration scaled) {
  return std::getenv("LIGHTSHIP_TEST_FULL_LENGTH") != nullptr ? real : scaled;
}

}  // namespace lightship::test
