#pragma once

#include "lightship/process_group.h"
#include "lightship/tensor.h"

// The kernels in plain C++. These define the results, down to the bit.
namespace lightship::collective::portable {

void Reduce(const Tensor& out, const Tensor& a, const Tensor& b, ReduceOp op);
void FillIdentity(const Tensor& tensor, ReduceOp op);
void Divide(const Tensor& out, const Tensor& in, double divisor);

}  // namespace lightship::collective::portable
