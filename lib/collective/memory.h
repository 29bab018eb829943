#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lightship/tensor.h"

// Work on validated tensors, wherever they are. On a GPU it comes after what each tensor's stream
// holds at the time of the call. Host tensors never cause CUDA to be loaded.
namespace lightship::collective {

namespace cuda {
class Stream;
}

inline bool OnGpu(const Tensor& tensor) { return tensor.device().kind == Device::Kind::kCuda; }

// What only the driver can tell: InvalidArgument unless a tensor that claims to be on a GPU is on
// that one, with a stream that runs its work.
absl::Status CheckDevice(const Tensor& tensor);

struct Allocation {
  Tensor bytes;
  std::shared_ptr<void> owner;
};

// On a GPU, `owner` may be let go of while an Arithmetic still has work on the memory.
absl::StatusOr<Allocation> Allocate(Device device, size_t bytes);

// Hands the tensor's bytes to `take` in host memory, piece by piece and in order. Blocks.
absl::Status ReadBytes(const Tensor& tensor,
                       const std::function<void(std::span<const std::byte>)>& take);

// Between tensors with as many bytes, of which at most one is on a GPU. Blocks.
absl::Status CopyBytes(const Tensor& to, const Tensor& from);

// Numbers whose sum is that of |x|^p over float tensors on GPUs, or for an infinite p whose largest
// is that of |x|. The same tensors give the same numbers. Blocks.
absl::StatusOr<std::vector<double>> FoldOnGpus(const std::vector<Tensor>& tensors, double p);

// The loops of kernels.h, each on tensors of one device. On the host they run at once. On a GPU
// they are queued on the stream that Allocate's results name, and any error is kept for Finish.
class Arithmetic {
 public:
  void Divide(const Tensor& out, const Tensor& in, double divisor);
  void Add(const Tensor& total, const Tensor& term);
  void Zero(const Tensor& tensor);

  // Blocks until all is done, and takes the first error since the last call.
  absl::Status Finish();

 private:
  template <typename Queue>
  void OnStream(const Tensor& out, const Tensor& in, Queue queue);

  std::vector<cuda::Stream*> used_;
  absl::Status status_;
};

}  // namespace lightship::collective
