#include "lib/collective/kernels.h"

#include <cstring>

#include "lib/base/invariant.h"
#include "lib/collective/kernels/avx2.h"
#include "lib/collective/kernels/portable.h"

namespace lightship::collective {
namespace {

Tensor From(const Tensor& tensor, size_t offset) {
  return tensor.Slice(offset, tensor.count() - offset);
}

}  // namespace

void Reduce(const Tensor& out, const Tensor& a, const Tensor& b, ReduceOp op) {
  INVARIANT(a.count() == out.count() && b.count() == out.count());
  INVARIANT(a.type() == out.type() && b.type() == out.type());
  const size_t done = avx2::Reduce(out, a, b, op);
  portable::Reduce(From(out, done), From(a, done), From(b, done), op);
}

void FillIdentity(const Tensor& tensor, ReduceOp op) {
  if (op == ReduceOp::kMax || op == ReduceOp::kMin) {
    portable::FillIdentity(tensor, op);
  } else if (tensor.count() > 0) {
    std::memset(tensor.data(), 0, tensor.bytes());
  }
}

void Divide(const Tensor& out, const Tensor& in, double divisor) {
  INVARIANT(in.count() == out.count());
  if (divisor == 1 && out.type() == in.type()) {
    if (out.data() != in.data() && out.count() > 0) std::memcpy(out.data(), in.data(), in.bytes());
    return;
  }
  const size_t done = avx2::Divide(out, in, divisor);
  portable::Divide(From(out, done), From(in, done), divisor);
}

}  // namespace lightship::collective
