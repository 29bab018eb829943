#include "lib/collective/nccl/communicator.h"

#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "lib/base/clock.h"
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
absl::Status Checked(const cuda::Nccl& nccl, const char* call, NcclResult result) {
  if (Accepted(result)) return absl::OkStatus();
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

absl::StatusOr<std::unique_ptr<Communicator>> Communicator::Create(const cuda::Nccl& nccl,
                                                                   cuda::Gpu& gpu, int rank,
                                                                   int size) {
  std::unique_ptr<Communicator> made(new Communicator(nccl, rank, size));
  ASSIGN_OR_RETURN(made->stream_, cuda::Stream::Create(gpu));
  ASSIGN_OR_RETURN(made->thread_, CallThread::Start());
  return made;
}

Communicator::~Communicator() {
  if (handle_ == nullptr) return;
  const absl::Status aborted =
      OnThread([&] { return Checked(nccl_, nccl_.abort.name, nccl_.abort.call(handle_)); });
  if (!aborted.ok()) base::Log(base::LogLevel::kWarning, aborted.message());
  stream_->Finish().IgnoreError();
}

absl::Status Communicator::OnThread(absl::FunctionRef<absl::Status()> call) {
  return thread_->Run([&] {
    const cuda::Gpu::Scope scope(stream_->gpu());
    return call();
  });
}

absl::StatusOr<cuda::NcclId> Communicator::MakeId(const cuda::Nccl& nccl, const cuda::Gpu& gpu) {
  const cuda::Gpu::Scope scope(gpu);
  cuda::NcclId id{};
  RETURN_IF_ERROR(Checked(nccl, nccl.make_id.name, nccl.make_id.call(&id)));
  return id;
}

// NCCL writes the handle before it has connected, so one that never does can still be aborted.
absl::Status Communicator::Join(const cuda::NcclId& id) {
  return OnThread([&] {
    cuda::NcclConfig config;
    return Checked(nccl_, nccl_.init.name, nccl_.init.call(&handle_, size_, id, rank_, &config));
  });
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
  return Launch(function.name,
                [&] { return function.call(arguments..., handle_, stream_->handle()); });
}

template <typename Signature>
absl::Status Communicator::RunForEach(const cuda::Function<Signature>& function,
                                      std::span<const Tensor> tensors, int peer) {
  return Launch(function.name, [&] {
    NcclResult result = nccl_.begin_batch.call();
    if (!Accepted(result)) return result;
    for (size_t i = 0; i < tensors.size() && Accepted(result); ++i) {
      result = function.call(tensors[i].data(), tensors[i].bytes(), NcclType::kUInt8, peer, handle_,
                             stream_->handle());
    }
    const NcclResult ended = nccl_.end_batch.call();
    return Accepted(result) ? ended : result;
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

absl::Status Communicator::Send(std::span<const Tensor> tensors, int peer) {
  return RunForEach(nccl_.send, tensors, peer);
}

absl::Status Communicator::Receive(std::span<const Tensor> tensors, int peer) {
  return RunForEach(nccl_.receive, tensors, peer);
}

// Until NCCL is idle, the kernel may not be on the stream yet, and an event would precede it. As a
// rule that is soon, so the communicator's thread waits for a while before the caller takes over.
absl::Status Communicator::Launch(const char* name, absl::FunctionRef<NcclResult()> call) {
  constexpr Duration kUsualLaunch = std::chrono::milliseconds(1);
  bool idle = false;
  RETURN_IF_ERROR(OnThread([&] {
    RETURN_IF_ERROR(Checked(nccl_, name, call()));
    return cuda::PollUntil([&, until = Clock::now() + kUsualLaunch]() -> absl::StatusOr<bool> {
      ASSIGN_OR_RETURN(idle, AskIfIdle(name));
      return idle || Clock::now() >= until;
    });
  }));
  if (idle) return absl::OkStatus();
  return cuda::PollUntil([&]() -> absl::StatusOr<bool> {
    RETURN_IF_ERROR(go_on_());
    return Idle();
  });
}

absl::StatusOr<bool> Communicator::Idle() {
  absl::StatusOr<bool> idle;
  RETURN_IF_ERROR(OnThread([&] { return (idle = AskIfIdle("the background")).status(); }));
  return idle;
}

absl::StatusOr<bool> Communicator::AskIfIdle(const char* name) {
  NcclResult state = NcclResult::kSuccess;
  const NcclResult asked = nccl_.get_state.call(handle_, &state);
  if (asked != NcclResult::kSuccess) state = asked;
  RETURN_IF_ERROR(Checked(nccl_, name, state));
  return state == NcclResult::kSuccess;
}

}  // namespace lightship::collective
