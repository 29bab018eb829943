#pragma once

#include <gtest/gtest.h>

#include "tests/simulator/simulation.h"

namespace lightship::sim {

// Runs seeds until one breaks a promise, which fails the test. Returns the paths they reached.
inline std::bitset<kPathNames.size()> ExpectPromisesKept(uint64_t first, uint64_t count) {
  std::bitset<kPathNames.size()> reached;
  for (uint64_t seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    const Outcome outcome = Simulate(seed);
    reached |= outcome.reached;
    for (const auto& [promise, detail] : outcome.violations) {
      ADD_FAILURE() << "seed " << seed << " broke \"" << promise << "\": " << detail
                    << "\nreplay it with: build/bin/lightship_simulate " << seed;
    }
  }
  return reached;
}

}  // namespace lightship::sim
