#include "lib/collective/gpu_call.h"

#include <utility>

#include "lib/base/compute_timer.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/collective/memory.h"

namespace lightship::collective {

absl::StatusOr<std::shared_ptr<GpuCall>> GpuCall::Mark(const Collective& collective) {
  const Tensor& input = collective.input;
  const Tensor& output = collective.output;
  RETURN_IF_ERROR(CheckDevice(input));
  if (output.data() != input.data() || output.stream() != input.stream()) {
    RETURN_IF_ERROR(CheckDevice(output));
  }
  if (collective.by_nccl) RETURN_IF_ERROR(cuda::LoadNccl().status());
  ASSIGN_OR_RETURN(cuda::Gpu* const gpu, cuda::Gpu::Get(input.device().index));
  auto call = std::make_shared<GpuCall>(*gpu);
  for (void* stream : {input.stream(), output.stream()}) {
    ASSIGN_OR_RETURN(cuda::Event event, gpu->Mark(stream));
    call->inputs_.push_back(std::move(event));
    if (stream == output.stream()) break;
  }
  return call;
}

void GpuCall::Assign(std::shared_ptr<NcclGroup> group) {
  group_ = std::move(group);
  group_->Start(gpu_);
  const base::MutexLock lock(mutex_);
  turn_ = std::make_unique<LaunchOrder::Turn>(group_->order());
}

void GpuCall::Launch(const Collective& collective, double divisor) {
  std::unique_ptr<LaunchOrder::Turn> turn;
  {
    const base::MutexLock lock(mutex_);
    turn = std::move(turn_);
  }
  absl::StatusOr<cuda::Event> end = base::CatchAsStatus([&] {
    return IsCopy(collective) ? LaunchCopy(collective, divisor)
                              : group_->Launch(collective, divisor, inputs_, *turn);
  });
  turn.reset();
  const base::MutexLock lock(mutex_);
  end_ = std::move(end);
  launched_.NotifyAll();
}

// With no peer, or nothing to send, a collective needs no communicator.
bool GpuCall::IsCopy(const Collective& collective) const {
  return group_->spec().size == 1 || collective.input.count() == 0;
}

absl::StatusOr<cuda::Event> GpuCall::LaunchCopy(const Collective& collective,
                                                double divisor) const {
  cuda::Stream& stream = gpu_.shared_stream();
  for (const cuda::Event& input : inputs_) RETURN_IF_ERROR(input.Precede(stream.handle()));
  RETURN_IF_ERROR(stream.Divide(collective.output, collective.input, divisor));
  return gpu_.Mark(stream.handle());
}

bool GpuCall::Precede(void* stream) {
  std::optional<absl::StatusOr<cuda::Event>> end;
  {
    const base::MutexLock lock(mutex_);
    end = end_;
  }
  return end && end->ok() && (*end)->Precede(stream).ok();
}

absl::Status GpuCall::AwaitInput(const net::Cancellation& cancellation) const {
  for (const cuda::Event& event : inputs_) {
    RETURN_IF_ERROR(cuda::PollUntil([&]() -> absl::StatusOr<bool> {
      if (cancellation.cancelled()) return cancellation.status();
      absl::StatusOr<bool> reached = event.Reached();
      if (!reached.value_or(true)) base::ComputeTimer::NoteGpuBusy();
      return reached;
    }));
  }
  return absl::OkStatus();
}

absl::StatusOr<cuda::Event> GpuCall::AwaitLaunch() {
  const base::MutexLock lock(mutex_);
  launched_.Wait(mutex_,
                 [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return end_.has_value(); });
  return end_.value_or(absl::InternalError("nothing was launched"));
}

absl::Status GpuCall::AwaitResult(const Collective& collective,
                                  const net::Cancellation& cancellation) {
  ASSIGN_OR_RETURN(const cuda::Event end, AwaitLaunch());
  RETURN_IF_ERROR(AwaitInput(cancellation));
  return IsCopy(collective) ? cuda::PollUntil([&] { return end.Reached(); }) : group_->Await(end);
}

void GpuCall::Abandon(const Collective& collective, const absl::Status& found) {
  if (const base::MutexLock lock(mutex_); collective.launch == LaunchBy::kBackend && !end_) {
    turn_.reset();
    return;
  }
  if (!found.ok()) group_->Fail(found).IgnoreError();
  const absl::StatusOr<cuda::Event> end = AwaitLaunch();
  group_->AwaitRelease(end.ok() ? &*end : nullptr);
}

}  // namespace lightship::collective
