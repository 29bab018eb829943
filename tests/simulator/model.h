#pragma once

#include <cstdint>
#include <vector>

namespace lightship::sim {

// One rank's shard of the model.
struct Model {
  static constexpr int kFrozenParts = 4;

  uint64_t step = 0;
  uint64_t chain = 0;  // A hash of the initial weights and of every update since.
  uint64_t flips = 0;  // Bits that have gone wrong. Kept apart, so that `chain` stays checkable.
  // The same in the frozen state. An audit's sample covers one of these bits, chosen by the step.
  uint64_t frozen_flips = 0;
  bool partial = false;  // A rolling heal has begun to overwrite it, and no heal has made it whole.
  std::vector<bool> used;  // By batch index: it is in one of the updates.

  // What is wrong in the state that an audit reads.
  uint64_t visible_flips(bool sample) const {
    const uint64_t frozen = frozen_flips & (sample ? 1U << step % kFrozenParts : ~0U);
    return flips ^ frozen * 0x9e3779b97f4a7c15;
  }
  bool has_used(uint64_t batch) const { return batch < used.size() && used[batch]; }
};

// A gradient, and the batches that went into it.
struct Gradient {
  uint64_t sum = 0;
  std::vector<uint64_t> batches;
};

}  // namespace lightship::sim
