#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/status_macros.h"
#include "lib/collective/cuda/device_code.h"
#include "lib/collective/cuda/gpu.h"
#include "lib/collective/memory.h"
#include "lightship/tensor.h"

namespace lightship::collective::cuda {

// A CUDA stream that Lightship owns, with no implicit wait for the default stream. Only Finish
// blocks. The methods ignore Tensor::stream, so call Follow for that. Thread-safe.
class Stream {
 public:
  // Kernels run in blocks of this many threads, and in at most kMaxThreads.
  static constexpr size_t kBlock = 256;
  static constexpr size_t kMaxThreads = 1024 * kBlock;

  static absl::StatusOr<std::unique_ptr<Stream>> Create(Gpu& gpu);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  Gpu& gpu() const { return gpu_; }
  CUstream_st* handle() const { return handle_; }

  // Makes later work wait for what has been queued on `other` so far.
  absl::Status Follow(void* other);
  // The same for the stream of each item's tensor, once for each stream.
  template <typename Items, typename TensorOf = std::identity>
  absl::Status FollowAll(const Items& items, TensorOf tensor_of = {}) {
    std::vector<void*> followed;
    for (const auto& item : items) {
      void* const other = std::invoke(tensor_of, item).stream();
      if (std::ranges::count(followed, other) > 0) continue;
      RETURN_IF_ERROR(Follow(followed.emplace_back(other)));
    }
    return absl::OkStatus();
  }

  // Blocks until what has been queued so far is done.
  absl::Status Finish();

  // Allocates GPU memory for work that is queued later. Releasing the pointer queues the free on
  // this stream, so other streams must be done with the memory, and this one must still exist.
  absl::StatusOr<std::shared_ptr<void>> Allocate(size_t bytes);

  // `to` and `from` must each be on this GPU or in pinned host memory.
  absl::Status Copy(void* to, const void* from, size_t bytes);
  absl::Status Zero(const Tensor& tensor);

  // As collective::Divide. The second takes pairs that do not depend on each other, in few
  // launches.
  absl::Status Divide(const Tensor& out, const Tensor& in, double divisor);
  absl::Status Divide(std::span<const TensorPair> pairs, double divisor);
  absl::Status Map(Mapping mapping, const Tensor& out, const Tensor& in, int64_t value = 0);

  // Folds `tensors` into the fp64 `totals`, whose count is a multiple of kBlock up to kMaxThreads.
  absl::Status Fold(const Tensor& totals, std::span<const Tensor> tensors, double p);

  // Runs a kernel on a grid of `rows`, each with at least `threads` or else kMaxThreads.
  absl::Status Launch(Kernel kernel, size_t threads, size_t rows, void* arguments);

 private:
  Stream(Gpu& gpu, CUstream_st* handle) : gpu_(gpu), handle_(handle) {}
  absl::Status MapAll(MapArguments arguments, std::span<const TensorPair> pairs);

  Gpu& gpu_;
  CUstream_st* const handle_;
};

}  // namespace lightship::collective::cuda
