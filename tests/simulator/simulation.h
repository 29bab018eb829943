#pragma once

#include <bitset>
#include <cstdint>
#include <ostream>
#include <vector>

#include "tests/simulator/world.h"

namespace lightship::sim {

struct Outcome {
  std::vector<Violation> violations;  // In the order in which they happened.
  std::bitset<kPathNames.size()> reached;
};

// Draws a cluster and its faults from the seed, and runs it until its jobs have finished.
Outcome Simulate(uint64_t seed, std::ostream* trace = nullptr, Fingerprint* fingerprint = nullptr);

}  // namespace lightship::sim
