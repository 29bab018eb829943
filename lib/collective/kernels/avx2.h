#pragma once

#include <cstddef>

#include "lightship/process_group.h"
#include "lightship/tensor.h"

// AVX2 is turned on for each function and not for the file: with -mavx2, the linker could pick that
// file's copy of an inline function for callers on any processor.
#define VECTORISED __attribute__((target("avx2,f16c")))

// The kernels in AVX2 and F16C. Each does as many whole vectors as it can from the front of the
// tensors and returns the number of elements in them: 0 on a processor that is not Supported.
namespace lightship::collective::avx2 {

bool Supported();

size_t Reduce(const Tensor& out, const Tensor& a, const Tensor& b, ReduceOp op);
size_t Divide(const Tensor& out, const Tensor& in, double divisor);

}  // namespace lightship::collective::avx2
