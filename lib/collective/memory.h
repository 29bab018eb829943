#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lightship/tensor.h"

// Operations on validated tensors, on the host or on a GPU. On a GPU, each runs after the work that
// is queued on its tensors' streams at the time of the call. Host tensors never cause CUDA to be
// loaded.
namespace lightship::collective {

namespace cuda {
class Stream;
}

inline bool OnGpu(const Tensor& tensor) { return tensor.device().kind == Device::Kind::kCuda; }

// Makes the checks that need the CUDA driver. Returns InvalidArgument if a GPU tensor's memory is
// not on the GPU that it names, or if its stream is the per-thread one or is being captured.
absl::Status CheckDevice(const Tensor& tensor);

// The result and the operand of one operation.
struct TensorPair {
  Tensor out;
  Tensor in;
};

struct Allocation {
  Tensor bytes;
  std::shared_ptr<void> owner;
};

// On a GPU, `owner` may be let go of while an Arithmetic still has work on the memory. If the GPU
// is full, this has the framework give back what it caches, as cuda/room.h describes.
absl::StatusOr<Allocation> Allocate(Device device, size_t bytes);

// The same memory, for reading or writing in many small parts. Those come after the work that is
// queued on the tensor's stream now, and do not wait for what is queued there later.
absl::StatusOr<Tensor> AsOfNow(const Tensor& tensor);

// Hands the tensor's bytes to `take` in host memory, piece by piece and in order. Blocks.
absl::Status ReadBytes(const Tensor& tensor,
                       const std::function<void(std::span<const std::byte>)>& take);

// Copies between tensors of equal size in bytes, on the host or on one GPU. Blocks.
absl::Status CopyBytes(const Tensor& to, const Tensor& from);

// Returns partial results for the p-norm of float tensors on GPUs. Their sum is the sum of |x|^p,
// or for an infinite p, their largest is the largest |x|. The same tensors give the same numbers.
// Blocks.
absl::StatusOr<std::vector<double>> FoldOnGpus(const std::vector<Tensor>& tensors, double p);

// The loops of kernels.h, each on tensors of one device. On the host they run at once. On a GPU
// they are queued on the stream that Allocate's results name, and any error is kept for Finish.
class Arithmetic {
 public:
  void Divide(const Tensor& out, const Tensor& in, double divisor);
  // The pairs must not depend on each other. On a GPU they share launches.
  void Divide(std::span<const TensorPair> pairs, double divisor);
  void Add(const Tensor& total, const Tensor& term);
  void Zero(const Tensor& tensor);

  // Blocks until all is done, and takes the first error since the last call.
  absl::Status Finish();
  // In place of Finish: makes later work wait for all of it, on the tensors' streams and on
  // `stream`, which is of the GPU that was used first. Does not block.
  absl::Status FinishOnStreams(void* stream);

 private:
  // One of our streams, and the tensors' streams that it has followed.
  struct Used {
    cuda::Stream* stream = nullptr;
    std::vector<void*> followed;
  };

  template <typename Queue>
  void OnStream(std::span<const TensorPair> pairs, Queue queue);

  std::vector<Used> used_;
  absl::Status status_;
};

}  // namespace lightship::collective
