#include "lib/collective/nccl/communicator.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"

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

}  // namespace

Communicator::~Communicator() {
  if (handle_ == nullptr) return;
  const cuda::Gpu::Scope scope(stream_.gpu());
  if (const NcclResult result = nccl_.abort.call(handle_); result != NcclResult::kSuccess) {
    base::Log(base::LogLevel::kWarning, Failure(nccl_.abort.name, result).message());
  }
}

absl::StatusOr<cuda::NcclId> Communicator::MakeId() {
  const cuda::Gpu::Scope scope(stream_.gpu());
  cuda::NcclId id{};
  const NcclResult result = nccl_.make_id.call(&id);
  if (result != NcclResult::kSuccess) return Failure(nccl_.make_id.name, result);
  return id;
}

// NCCL writes the handle before it has connected, so one that never does can still be aborted.
absl::Status Communicator::Join(const cuda::NcclId& id, int rank, int size) {
  const cuda::Gpu::Scope scope(stream_.gpu());
  cuda::NcclConfig config;
  return Settle(nccl_.init.name, nccl_.init.call(&handle_, size, id, rank, &config));
}

template <typename Signature, typename... Arguments>
absl::Status Communicator::Run(const cuda::Function<Signature>& function, Arguments... arguments) {
  const cuda::Gpu::Scope scope(stream_.gpu());
  // Until Settle returns, the kernel may not be on the stream yet, and an event would precede it.
  RETURN_IF_ERROR(Settle(function.name, function.call(arguments..., handle_, stream_.handle())));
  ASSIGN_OR_RETURN(const cuda::Event end, stream_.gpu().Mark(stream_.handle()));
  return cuda::PollUntil([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const bool reached, end.Reached());
    ASSIGN_OR_RETURN(const bool idle, Idle(function.name));
    return reached && idle;
  });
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

absl::Status Communicator::Settle(const char* call, NcclResult result) {
  if (result != NcclResult::kSuccess && result != NcclResult::kInProgress) {
    return Failure(call, result);
  }
  return cuda::PollUntil([&] { return Idle(call); });
}

// There is no deadline here: the lighthouse decides who is too slow, and its verdict cancels.
absl::StatusOr<bool> Communicator::Idle(const char* call) {
  if (cancellation_.cancelled()) return cancellation_.status();
  NcclResult state = NcclResult::kSuccess;
  const NcclResult asked = nccl_.get_state.call(handle_, &state);
  if (asked != NcclResult::kSuccess) state = asked;
  if (state == NcclResult::kSuccess || state == NcclResult::kInProgress) {
    return state == NcclResult::kSuccess;
  }
  return Failure(call, state);
}

// A peer's death can show as almost any result, so all but misuse are reported as Unavailable.
absl::Status Communicator::Failure(const char* call, NcclResult result) const {
  const char* last = nccl_.last_error.call(nullptr);
  const std::string text = absl::StrCat(
      call, " failed: ", nccl_.error_text.call(result),
      last == nullptr || *last == 0 ? "" : absl::StrCat(" (NCCL's latest warning: ", last, ")"));
  const bool misuse = result == NcclResult::kInvalidUsage || result == NcclResult::kInvalidArgument;
  return misuse ? absl::FailedPreconditionError(text) : absl::UnavailableError(text);
}

}  // namespace lightship::collective
