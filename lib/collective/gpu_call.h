#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/mutex.h"
#include "lib/collective/collective.h"
#include "lib/collective/cuda/gpu.h"
#include "lib/collective/nccl/group.h"

namespace lightship::collective {

// One collective on GPU memory, from the program's call until the GPU has let go of its tensors.
// The program's thread and the backend's share it. Thread-safe once it has been submitted.
class GpuCall {
 public:
  // Checks a validated collective's memory, and marks the work that is queued on its streams. It
  // calls CUDA, so it may block, and belongs on the caller's thread before any lock is taken.
  static absl::StatusOr<std::shared_ptr<GpuCall>> Mark(const Collective& collective);
  explicit GpuCall(cuda::Gpu& gpu) : gpu_(gpu) {}

  cuda::Gpu& gpu() const { return gpu_; }

  // For a collective by NCCL, just before it is submitted: starts the group, and takes the next
  // turn to launch. Does not block.
  void Assign(std::shared_ptr<NcclGroup> group) ABSL_LOCKS_EXCLUDED(mutex_);

  // Called once, by the thread that Collective::launch names. Blocks as NcclGroup::Launch does.
  void Launch(const Collective& collective, double divisor) ABSL_LOCKS_EXCLUDED(mutex_);
  // Makes later work on `stream` wait for the result. False if the launch has failed or is to come.
  bool Precede(void* stream) ABSL_LOCKS_EXCLUDED(mutex_);

  // The rest is for the backend's thread.

  // Blocks until the program's earlier work on the tensors is done.
  absl::Status AwaitInput(const net::Cancellation& cancellation) const;
  // Blocks for the launch, and then until the GPU has finished.
  absl::Status AwaitResult(const Collective& collective, const net::Cancellation& cancellation)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // After a failure: blocks until the GPU has let go of the tensors. `found` is the failure if this
  // rank's backend has found it, and OK if that was cancelled.
  void Abandon(const Collective& collective, const absl::Status& found) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  bool IsCopy(const Collective& collective) const;
  absl::StatusOr<cuda::Event> LaunchCopy(const Collective& collective, double divisor) const;
  absl::StatusOr<cuda::Event> AwaitLaunch() ABSL_LOCKS_EXCLUDED(mutex_);

  cuda::Gpu& gpu_;
  std::vector<cuda::Event> inputs_;
  std::shared_ptr<NcclGroup> group_;

  base::Mutex mutex_;
  base::CondVar launched_;
  std::unique_ptr<LaunchOrder::Turn> turn_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::StatusOr<cuda::Event>> end_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship::collective
