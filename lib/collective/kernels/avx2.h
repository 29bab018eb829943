#pragma once

#include <cstddef>

#include "lightship/process_group.h"
#include "lightship/tensor.h"

// The kernels in AVX2 and F16C. Each does as many whole vectors as it can from the front of the
// tensors and returns the number of elements in them: 0 on a processor that is not Supported.
namespace lightship::collective::avx2 {

bool Supported();

size_t Reduce(const Tensor& out, const Tensor& a, const Tensor& b, ReduceOp op);
size_t Divide(const Tensor& out, const Tensor& in, double divisor);

}  // namespace lightship::collective::avx2
