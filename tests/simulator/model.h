#pragma once

#include <cstdint>
#include <vector>

namespace lightship::sim {

// One rank's shard of the model.
struct Model {
  uint64_t step = 0;
  uint64_t chain = 0;  // A hash of the initial weights and of every update since.
  uint64_t flips = 0;  // Bits that have gone wrong. Kept apart, so that `chain` stays checkable.
  std::vector<bool> used;  // By batch index: it is in one of the updates.

  bool has_used(uint64_t batch) const { return batch < used.size() && used[batch]; }
};

// A gradient, and the batches that went into it.
struct Gradient {
  uint64_t sum = 0;
  std::vector<uint64_t> batches;
};

}  // namespace lightship::sim
