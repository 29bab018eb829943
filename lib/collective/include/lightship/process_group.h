#pragma once

#include <cstdint>

#include "lightship/tensor.h"
#include "lightship/work.h"

namespace lightship {

namespace collective {
struct Collective;
}

// On bool, kSum and kMax are "or", kMin is "and", and kAverage is refused. Integer sums wrap, and
// integer averages round towards zero. An average sums 16-bit floats in fp32 and integers in int64.
// A NaN on any rank gives NaN under every operation.
enum class ReduceOp : uint8_t { kSum, kAverage, kMax, kMin };

// Collectives over a set of ranks. No call blocks, and each returns a Work that completes.
//
// Every rank must make the same calls in the same order, with equal counts, types and operations.
// Ranks that do not are told who differed and how. Calls are thread-safe, but their order is the
// caller's to keep. All ranks get bit-identical results. At most 1,024 collectives may be in
// flight at once.
//
// Host and GPU tensors may alternate, but each call's tensors are on one device, and a rank's GPU
// tensors are all on one GPU. Unless the backend is Gloo, ranks must agree on host or GPU too.
//
// A replica that is being healed adds the identity to a reduction, and zeros to an Allgather,
// whatever its tensors hold. Such replicas have the highest ranks.
class ProcessGroup {
 public:
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  virtual ~ProcessGroup() = default;

  // This rank's index, and the number of ranks. Both may change in StartStep.
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Reduces `tensor` in place. kAverage divides the sum by the number of contributors.
  Work Allreduce(Tensor tensor, ReduceOp op = ReduceOp::kSum);

  // For kAverage only: divides the sum of the tensors by the sum of the contributors' weights, or
  // leaves the sum as it is if that is 0. `weight` must be finite and not negative.
  Work Allreduce(Tensor tensor, ReduceOp op, double weight);

  // Fills `output`, which is size() times as long as `input`, with every rank's input in order.
  // `input` may be this rank's part of `output`.
  Work Allgather(Tensor output, Tensor input);

  // Reduces `input`, which is size() times as long as `output`, and gives each rank its part.
  // `input` is left unchanged, except that `output` may be this rank's part of it.
  Work ReduceScatter(Tensor output, Tensor input, ReduceOp op = ReduceOp::kSum);

  // Copies the tensor of rank `root`, which must be a contributor, to all.
  Work Broadcast(Tensor tensor, int root = 0);

  // Completes once every rank has called it.
  Work Barrier();

 protected:
  ProcessGroup() = default;

 private:
  virtual Work Submit(const collective::Collective& collective) = 0;
};

}  // namespace lightship
