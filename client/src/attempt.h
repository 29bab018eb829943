#pragma once

#include <cstdint>
#include <vector>

namespace lightship::client {

// The terms of one attempt at a step. They are fixed when the attempt begins.
struct Attempt {
  uint64_t serial = 0;  // Counts this rank's attempts, from 1.
  uint64_t epoch = 0;
  uint64_t lineage = 0;
  uint64_t step = 0;
  std::vector<int64_t> batches;  // This replica's share, in ascending order.
  bool contributing = false;
  // All the replica's ranks may reuse the gradients that they computed in the previous attempt.
  bool kept = false;
  // Some replica has batches to compute before this attempt's gradients can be reduced.
  bool recompute = false;
  // This rank was to get state before the attempt, and has not. It has refused the attempt.
  bool heal_failed = false;
};

}  // namespace lightship::client
