#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lightship/tensor.h"

namespace lightship::collective::cuda {

struct HashInput {
  Tensor tensor;  // On a GPU.
  uint64_t seed = 0;
};

// What XXH3_64bits_withSeed gives for the bytes of each input, after the work that is queued on its
// stream. Only the hashes leave the GPU. Blocks.
absl::StatusOr<std::vector<uint64_t>> HashOnGpus(std::span<const HashInput> inputs);

}  // namespace lightship::collective::cuda
