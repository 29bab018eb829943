#include "lib/collective/nccl/communicator.h"

#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/collective/cuda/room.h"

namespace lightship::collective {
namespace {

using cuda::NcclOp;
using cuda::NcclResult;
using cuda::NcclType;

NcclType NcclTypeOf(const Tensor& tensor) {
  static constexpr std::array kTypes = {NcclType::kFloat16, NcclType::kBFloat16, NcclType::kFloat32,
                                        NcclType::kFloat64, NcclType::kInt32,    NcclType::kInt64,
                                        NcclType::kUInt8,   NcclType::kUInt8};
  return kTypes[static_cast<size_t>(tensor.type())];
}

// NCCL's own average would count replicas that are being healed, and round 1/n to the type.
NcclOp NcclOpOf(ReduceOp op) {
  if (op == ReduceOp::kMax) return NcclOp::kMax;
  return op == ReduceOp::kMin ? NcclOp::kMin : NcclOp::kSum;
}

bool Accepted(NcclResult result) {
  return result == NcclResult::kSuccess || result == NcclResult::kInProgress;
}

// A peer's death can show as almost any result, so all but misuse are reported as Unavailable.
absl::Status Failure(const cuda::Nccl& nccl, const char* call, NcclResult result) {
  // NCCL has no result of its own for a full GPU.
  if (result == NcclResult::kCudaError) cuda::AskForRoom();
  const char* last = nccl.last_error.call(nullptr);
  const std::string text = absl::StrCat(
      "NCCL failed in ", call, ": ", nccl.error_text.call(result),
      last == nullptr || *last == 0 ? "" : absl::StrCat(" (its latest warning: ", last, ")"));
  const bool misuse = result == NcclResult::kInvalidUsage || result == NcclResult::kInvalidArgument;
  return misuse ? absl::InvalidArgumentError(text) : absl::UnavailableError(text);
}

}  // namespace

Communicator::~Communicator() {
  if (handle_ != nullptr) {
    const cuda::Gpu::Scope scope(stream_->gpu());
    if (const NcclResult result = nccl_.abort.call(handle_); !Accepted(result)) {
      base::Log(base::LogLevel::kWarning, Failure(nccl_, nccl_.abort.name, result).message());
    }
  }
  stream_->Finish().IgnoreError();
}

absl::StatusOr<cuda::NcclId> Communicator::MakeId(const cuda::Nccl& nccl, const cuda::Gpu& gpu) {
  const cuda::Gpu::Scope scope(gpu);
  cuda::NcclId id{};
  const NcclResult result = nccl.make_id.call(&id);
  if (result != NcclResult::kSuccess) return Failure(nccl, nccl.make_id.name, result);
  return id;
}

// NCCL writes the handle before it has connected, so one that never does can still be aborted.
absl::Status Communicator::Join(const cuda::NcclId& id) {
  const cuda::Gpu::Scope scope(stream_->gpu());
  cuda::NcclConfig config;
  const NcclResult result = nccl_.init.call(&handle_, size_, id, rank_, &config);
  return Accepted(result) ? absl::OkStatus() : Failure(nccl_, nccl_.init.name, result);
}

absl::StatusOr<void*> Communicator::Scratch(size_t bytes) {
  if (bytes <= scratch_bytes_) return scratch_.get();
  absl::StatusOr<std::shared_ptr<void>> memory = stream_->Allocate(std::bit_ceil(bytes));
  // To empty the cache here could wait for a stuck kernel, while this thread holds up its abort.
  if (absl::IsResourceExhausted(memory.status())) cuda::AskForRoom();
  ASSIGN_OR_RETURN(scratch_, std::move(memory));
  scratch_bytes_ = std::bit_ceil(bytes);
  return scratch_.get();
}

template <typename Signature, typename... Arguments>
absl::Status Communicator::Run(const cuda::Function<Signature>& function, Arguments... arguments) {
  const cuda::Gpu::Scope scope(stream_->gpu());
  return Settle(function.name, function.call(arguments..., handle_, stream_->handle()));
}

template <typename Signature>
absl::Status Communicator::RunForEach(const cuda::Function<Signature>& function,
                                      std::span<const Tensor> tensors, int peer) {
  const cuda::Gpu::Scope scope(stream_->gpu());
  NcclResult result = nccl_.begin_batch.call();
  if (!Accepted(result)) return Failure(nccl_, nccl_.begin_batch.name, result);
  for (size_t i = 0; i < tensors.size() && Accepted(result); ++i) {
    result = function.call(tensors[i].data(), tensors[i].bytes(), NcclType::kUInt8, peer, handle_,
                           stream_->handle());
  }
  const NcclResult ended = nccl_.end_batch.call();
  return Settle(function.name, Accepted(result) ? ended : result);
}

absl::Status Communicator::Allreduce(const Tensor& tensor, ReduceOp op) {
  return Run(nccl_.allreduce, tensor.data(), tensor.data(), tensor.count(), NcclTypeOf(tensor),
             NcclOpOf(op));
}

absl::Status Communicator::ReduceScatter(const Tensor& output, const Tensor& input, ReduceOp op) {
  return Run(nccl_.reduce_scatter, input.data(), output.data(), output.count(), NcclTypeOf(output),
             NcclOpOf(op));
}

absl::Status Communicator::Allgather(const Tensor& output, const Tensor& input) {
  return Run(nccl_.allgather, input.data(), output.data(), input.bytes(), NcclType::kUInt8);
}

absl::Status Communicator::Broadcast(const Tensor& tensor, int root) {
  return Run(nccl_.broadcast, tensor.data(), tensor.data(), tensor.bytes(), NcclType::kUInt8, root);
}

absl::Status Communicator::Send(std::span<const Tensor> tensors, int peer) {
  return RunForEach(nccl_.send, tensors, peer);
}

absl::Status Communicator::Receive(std::span<const Tensor> tensors, int peer) {
  return RunForEach(nccl_.receive, tensors, peer);
}

// Until this returns, the kernel may not be on the stream yet, and an event would precede it.
absl::Status Communicator::Settle(const char* call, NcclResult result) {
  if (!Accepted(result)) return Failure(nccl_, call, result);
  return cuda::PollUntil([&]() -> absl::StatusOr<bool> {
    RETURN_IF_ERROR(go_on_());
    return Idle(call);
  });
}

absl::StatusOr<bool> Communicator::Idle(const char* call) {
  const cuda::Gpu::Scope scope(stream_->gpu());
  NcclResult state = NcclResult::kSuccess;
  const NcclResult asked = nccl_.get_state.call(handle_, &state);
  if (asked != NcclResult::kSuccess) state = asked;
  if (!Accepted(state)) return Failure(nccl_, call, state);
  return state == NcclResult::kSuccess;
}

}  // namespace lightship::collective
