#include "lib/collective/gpu_runner.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lib/base/compute_timer.h"
#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"
#include "lib/collective/gpu_input.h"

namespace lightship::collective {
namespace {

// Returns a final error if this rank's NCCL version differs from that of rank 0, which has the
// job's state. Ranks that match carry on until the others have left and the step is cancelled. If
// they failed first, the others might never learn of the mismatch.
absl::Status CompareVersions(std::span<const double> versions, int rank) {
  if (versions[rank] == versions[0]) return absl::OkStatus();
  return cuda::Final(absl::FailedPreconditionError(absl::StrCat(
      "this rank has NCCL ", cuda::NcclVersionText(static_cast<int>(versions[rank])),
      " but the group's first has ", cuda::NcclVersionText(static_cast<int>(versions[0])),
      "; install the same version on all machines")));
}

}  // namespace

GpuRunner::~GpuRunner() {
  const bool held = spec_.gpu.nccl_lock->Release(priority());
  // An abort waits for the whole device, so another group that is stuck must begin its own first.
  // That abort need not have finished, since ranks on one host may wait for each other inside it. A
  // group that held the lock does not wait: it is the stuck one, and the next holder may be queued
  // behind its kernel.
  if (communicator_ && !held) spec_.gpu.nccl_lock->AwaitNoneRunning();
  communicator_.reset();
  if (stream_ != nullptr) stream_->Finish().IgnoreError();
}

absl::Status GpuRunner::Run(const Collective& collective, CallPosition position) {
  INVARIANT(collective.gpu_input != nullptr);
  if (stream_ == nullptr) {
    ASSIGN_OR_RETURN(stream_, cuda::Stream::Create(*collective.gpu_input->gpu));
  }
  INVARIANT(&stream_->gpu() == collective.gpu_input->gpu);
  // Wait for the input on the host, so that no NCCL kernel takes up a GPU while a peer is still
  // computing.
  for (const cuda::Event& event : collective.gpu_input->written) {
    RETURN_IF_ERROR(cuda::PollUntil([&]() -> absl::StatusOr<bool> {
      if (cancellation_.cancelled()) return cancellation_.status();
      absl::StatusOr<bool> reached = event.Reached();
      if (!reached.value_or(true)) base::ComputeTimer::NoteGpuBusy();
      return reached;
    }));
  }
  if (gloo_ == nullptr) {
    const double weight = collective.weight.value_or(0);
    RETURN_IF_ERROR(stream_->Divide(collective.output, collective.input, weight == 0 ? 1 : weight));
    return stream_->Finish();
  }
  return collective.by_nccl ? RunByNccl(collective, position) : RunStaged(collective, position);
}

// Runs the collective on pinned host copies. The messages are the same as for host tensors, so
// peers may have theirs on the host or on a GPU.
absl::Status GpuRunner::RunStaged(const Collective& collective, CallPosition position) {
  const Tensor& input = collective.input;
  const Tensor& output = collective.output;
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
  const double divisor = gloo_->Rendezvous(collective, position);
  if (collective.input.count() == 0) return absl::OkStatus();
  // After a failure the lock is kept until the abort, which comes next.
  AcquireNcclLock();
  if (!communicator_) RETURN_IF_ERROR(Connect());
  RETURN_IF_ERROR(nccl_->Run(collective, divisor));
  spec_.gpu.nccl_lock->Release(priority());
  RETURN_IF_ERROR(stream_->Finish());
  gloo_->Exchange(0);
  return absl::OkStatus();
}

void GpuRunner::AcquireNcclLock() {
  NcclLock& lock = *spec_.gpu.nccl_lock;
  while (std::ranges::min(gloo_->Exchange(lock.Acquire(priority()) ? 1 : 0)) == 0) {
    lock.Release(priority());
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  lock.MarkRunning();
}

absl::Status GpuRunner::Connect() {
  ASSIGN_OR_RETURN(const cuda::Nccl* nccl, cuda::LoadNccl());
  RETURN_IF_ERROR(CompareVersions(gloo_->Exchange(nccl->version), spec_.rank));
  RETURN_IF_ERROR(
      watchdog_.emplace(cancellation_, spec_.gpu.abort_timeout, spec_.key.self).status());
  gloo_->Exchange(0);  // No rank begins NCCL's set-up unless all have passed the checks.
  communicator_.emplace(*nccl, *stream_, cancellation_);
  nccl_.emplace(*communicator_, *stream_, spec_);
  cuda::NcclId id{};
  if (spec_.rank == 0) {
    ASSIGN_OR_RETURN(id, communicator_->MakeId());
  }
  gloo_->Share({id.bytes, sizeof(id.bytes), DataType::kUInt8});
  return communicator_->Join(id, spec_.rank, spec_.size);
}

}  // namespace lightship::collective
