#include "lib/collective/gpu_runner.h"

#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"
#include "lib/collective/gpu_call.h"

namespace lightship::collective {

absl::Status GpuRunner::Run(const Collective& collective, CallPosition position) {
  INVARIANT(collective.gpu_call != nullptr);
  return collective.by_nccl ? RunByNccl(collective, position) : RunStaged(collective, position);
}

// Runs the collective on pinned host copies. The messages are the same as for host tensors, so
// peers may have theirs on the host or on a GPU.
absl::Status GpuRunner::RunStaged(const Collective& collective, CallPosition position) {
  const Tensor& input = collective.input;
  const Tensor& output = collective.output;
  if (stream_ == nullptr) {
    ASSIGN_OR_RETURN(stream_, cuda::Stream::Create(collective.gpu_call->gpu()));
  }
  RETURN_IF_ERROR(collective.gpu_call->AwaitInput(cancellation_));
  if (gloo_ == nullptr) {
    RETURN_IF_ERROR(stream_->Divide(output, input, DivisorAlone(collective)));
    return stream_->Finish();
  }
  const bool in_place = input.data() == output.data() && input.count() == output.count();
  ASSIGN_OR_RETURN(const std::shared_ptr<void> in, stream_->gpu().Pin(input.bytes()));
  ASSIGN_OR_RETURN(const std::shared_ptr<void> out,
                   in_place ? in : stream_->gpu().Pin(output.bytes()));
  Collective staged = collective;
  staged.input = {in.get(), input.count(), input.type()};
  staged.output = {out.get(), output.count(), output.type()};
  RETURN_IF_ERROR(stream_->Copy(in.get(), input.data(), input.bytes()));
  RETURN_IF_ERROR(stream_->Finish());
  gloo_->Run(staged, position);
  RETURN_IF_ERROR(stream_->Copy(output.data(), out.get(), output.bytes()));
  return stream_->Finish();
}

absl::Status GpuRunner::RunByNccl(const Collective& collective, CallPosition position) {
  const bool checked = gloo_ != nullptr && collective.launch != LaunchBy::kCallerUnchecked;
  const double divisor =
      checked ? gloo_->Rendezvous(collective, position) : DivisorAlone(collective);
  if (collective.launch == LaunchBy::kBackend) collective.gpu_call->Launch(collective, divisor);
  RETURN_IF_ERROR(collective.gpu_call->AwaitResult(collective, cancellation_));
  if (checked) gloo_->Rendezvous(collective, position);
  return absl::OkStatus();
}

}  // namespace lightship::collective
