#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "lightship/process_group.h"
#include "lightship/tensor.h"

namespace lightship::collective {

enum class Kind : uint8_t { kAllreduce, kAllgather, kReduceScatter, kBroadcast, kBarrier };

// One call on a ProcessGroup. An in-place collective has the same input and output.
struct Collective {
  Kind kind = Kind::kBarrier;
  Tensor input;
  Tensor output;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  std::optional<double> weight;
};

// Where a collective stands in the run. Ranks that pair up calls from different places disagree,
// even if the calls look alike.
struct Place {
  uint64_t step = 0;
  bool between_steps = false;
  uint32_t number = 0;  // Counts the group's collectives from 1, since the last verdict.
};

// InvalidArgument, with the remedy, for a null or misaligned pointer, an unknown type, a size that
// overflows, or memory on a GPU.
absl::Status Validate(const Tensor& tensor);

// Checks the tensors and every rule that ProcessGroup states for the arguments.
absl::Status Validate(const Collective& collective, int rank, int size, int contributors);

// Such as "allreduce max, 1 x fp32". Two calls match exactly when their descriptions do.
std::string Describe(const Collective& collective);

}  // namespace lightship::collective
