#pragma once

#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "lib/collective/cuda/stream.h"
#include "lib/collective/nccl/call_thread.h"
#include "lightship/process_group.h"

namespace lightship::collective {

// A non-blocking NCCL communicator, and the stream for its kernels. For one thread at a time.
//
// Each operation returns once its kernel is on the stream, or with an error. After an error only
// the destructor may be called. A kernel's end does not prove its result right, since a peer that
// aborts can let the others finish with wrong data.
class Communicator {
 public:
  // One rank calls MakeId and shares the result. Then all ranks, that one included, call Create
  // and Join, which only begins to connect. The communicator is ready once it is Idle.
  static absl::StatusOr<cuda::NcclId> MakeId(const cuda::Nccl& nccl, const cuda::Gpu& gpu);
  static absl::StatusOr<std::unique_ptr<Communicator>> Create(const cuda::Nccl& nccl,
                                                              cuda::Gpu& gpu, int rank, int size);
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
  absl::StatusOr<bool> Idle();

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
  Communicator(const cuda::Nccl& nccl, int rank, int size)
      : nccl_(nccl), rank_(rank), size_(size) {}

  // Runs `call` on the communicator's thread, with its GPU current.
  absl::Status OnThread(absl::FunctionRef<absl::Status()> call);
  template <typename Signature, typename... Arguments>
  absl::Status Run(const cuda::Function<Signature>& function, Arguments... arguments);
  template <typename Signature>
  absl::Status RunForEach(const cuda::Function<Signature>& function,
                          std::span<const Tensor> tensors, int peer);
  absl::Status Launch(const char* name, absl::FunctionRef<cuda::NcclResult()> call);
  absl::StatusOr<bool> AskIfIdle(const char* name);

  const cuda::Nccl& nccl_;
  const int rank_;
  const int size_;
  std::unique_ptr<cuda::Stream> stream_;
  std::unique_ptr<CallThread> thread_;
  ncclComm* handle_ = nullptr;
  std::function<absl::Status()> go_on_;
  std::shared_ptr<void> scratch_;
  size_t scratch_bytes_ = 0;
};

}  // namespace lightship::collective
