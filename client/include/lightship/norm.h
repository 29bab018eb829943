#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "lightship/process_group.h"
#include "lightship/tensor.h"

namespace lightship {

// The p-norm of floating-point tensors that are spread over the ranks of `groups`. p is positive,
// or infinity for the largest magnitude. Blocks for exactly one collective in each group, in order,
// so every rank must call it, also one that has no tensors. All get the same number, which is NaN
// if any element is. With no elements anywhere it is 0.
//
// A rank that passes bad input still takes part. It gets InvalidArgument, and the others Aborted.
absl::StatusOr<double> GlobalNorm(const std::vector<Tensor>& tensors, double p,
                                  const std::vector<ProcessGroup*>& groups = {});

// Scales the tensors down so that their GlobalNorm is at most `max_norm`, and returns the norm as
// it was before. If that is not finite, they are left as they are.
absl::StatusOr<double> ClipGlobalNorm(const std::vector<Tensor>& tensors, double max_norm, double p,
                                      const std::vector<ProcessGroup*>& groups = {});

}  // namespace lightship
