#pragma once

#include "lightship/process_group.h"
#include "lightship/tensor.h"

// Element-wise loops over validated host tensors of equal counts. They use AVX2 and F16C where the
// processor has them, and give the same bits without.
namespace lightship::collective {

// out = a op b, all of one type. `out` may be `a` or `b`. kAverage sums.
void Reduce(const Tensor& out, const Tensor& a, const Tensor& b, ReduceOp op);

// Fills `tensor` with the value that `op` ignores.
void FillIdentity(const Tensor& tensor, ReduceOp op);

// out = in / divisor, rounded to the type of `out`. The types are equal, or one is fp32 and the
// other a 16-bit float, or both are integers, which round towards zero and saturate. `out` may be
// `in`. A divisor of 1 copies or converts; bool takes no other.
void Divide(const Tensor& out, const Tensor& in, double divisor);

}  // namespace lightship::collective
