#pragma once

#include "absl/status/statusor.h"
#include "lib/collective/cuda/stream.h"
#include "lib/net/socket.h"
#include "lightship/process_group.h"

namespace lightship::collective {

// A non-blocking NCCL communicator. One thread makes all its calls, the destructor included.
//
// Each call returns once the GPU has finished it, or with an error as soon as NCCL reports one or
// `cancellation` fires. After an error a kernel may still be running on the tensors, and only the
// destructor may be called. Success does not prove a result right, since a peer that aborts can let
// the others finish with wrong data.
class Communicator {
 public:
  // The arguments must outlive it.
  Communicator(const cuda::Nccl& nccl, cuda::Stream& stream, const net::Cancellation& cancellation)
      : nccl_(nccl), stream_(stream), cancellation_(cancellation) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Aborts, also when all went well: NCCL's orderly way out would hang on a peer that has just
  // died. An abort can hang too, so keep an AbortWatchdog.
  ~Communicator();

  // One rank calls MakeId and shares the result. Then all ranks, that one included, call Join.
  absl::StatusOr<cuda::NcclId> MakeId();
  absl::Status Join(const cuda::NcclId& id, int rank, int size);

  // kAverage sums.
  absl::Status Allreduce(const Tensor& tensor, ReduceOp op);
  absl::Status ReduceScatter(const Tensor& output, const Tensor& input, ReduceOp op);
  absl::Status Allgather(const Tensor& output, const Tensor& input);
  absl::Status Broadcast(const Tensor& tensor, int root);

 private:
  template <typename Signature, typename... Arguments>
  absl::Status Run(const cuda::Function<Signature>& function, Arguments... arguments);
  absl::Status Settle(const char* call, cuda::NcclResult result);
  absl::StatusOr<bool> Idle(const char* call);
  absl::Status Failure(const char* call, cuda::NcclResult result) const;

  const cuda::Nccl& nccl_;
  cuda::Stream& stream_;
  const net::Cancellation& cancellation_;
  ncclComm* handle_ = nullptr;
};

}  // namespace lightship::collective
