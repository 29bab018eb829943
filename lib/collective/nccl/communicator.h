#pragma once

#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "lib/collective/cuda/stream.h"
#include "lightship/process_group.h"

namespace lightship::collective {

// A non-blocking NCCL communicator, and the stream for its kernels. For one thread at a time.
//
// Each operation returns once its kernel is on the stream, or with an error. After an error only
// the destructor may be called. A kernel's end does not prove its result right, since a peer that
// aborts can let the others finish with wrong data.
class Communicator {
 public:
  // One rank calls MakeId and shares the result. Then all ranks, that one included, call Join,
  // which only begins to connect. The communicator is ready once it is Idle.
  static absl::StatusOr<cuda::NcclId> MakeId(const cuda::Nccl& nccl, const cuda::Gpu& gpu);
  Communicator(const cuda::Nccl& nccl, std::unique_ptr<cuda::Stream> stream, int rank, int size)
      : nccl_(nccl), stream_(std::move(stream)), rank_(rank), size_(size) {}
  absl::Status Join(const cuda::NcclId& id);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Aborts, also when all went well: NCCL's orderly way out would hang on a peer that has just
  // died. An abort can hang too, so use an AbortWatchdog. Afterwards the GPU uses no tensor.
  ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }
  cuda::Stream& stream() { return *stream_; }

  // Whether NCCL has done all that was asked of it on the host. An error is one that NCCL has met
  // at any time, also in a kernel's transfers.
  absl::StatusOr<bool> Idle() { return Idle("the background"); }

  // An operation can wait for the peers, the first time that it needs a connection. Meanwhile it
  // keeps calling `go_on`, and gives up if that returns an error.
  void set_go_on(std::function<absl::Status()> go_on) { go_on_ = std::move(go_on); }

  // Memory for work on the stream, which is valid until a call for more.
  absl::StatusOr<void*> Scratch(size_t bytes);

  // kAverage sums.
  absl::Status Allreduce(const Tensor& tensor, ReduceOp op);
  absl::Status ReduceScatter(const Tensor& output, const Tensor& input, ReduceOp op);
  absl::Status Allgather(const Tensor& output, const Tensor& input);
  absl::Status Broadcast(const Tensor& tensor, int root);
  // The peer must make the other call, with tensors of the same sizes.
  absl::Status Send(std::span<const Tensor> tensors, int peer);
  absl::Status Receive(std::span<const Tensor> tensors, int peer);

 private:
  template <typename Signature, typename... Arguments>
  absl::Status Run(const cuda::Function<Signature>& function, Arguments... arguments);
  template <typename Signature>
  absl::Status RunForEach(const cuda::Function<Signature>& function,
                          std::span<const Tensor> tensors, int peer);
  absl::Status Settle(const char* call, cuda::NcclResult result);
  absl::StatusOr<bool> Idle(const char* call);

  const cuda::Nccl& nccl_;
  const std::unique_ptr<cuda::Stream> stream_;
  const int rank_;
  const int size_;
  ncclComm* handle_ = nullptr;
  std::function<absl::Status()> go_on_;
  std::shared_ptr<void> scratch_;
  size_t scratch_bytes_ = 0;
};

}  // namespace lightship::collective
