#pragma once

#include <memory>

#include "lib/collective/backend.h"
#include "lib/collective/cuda/stream.h"
#include "lib/collective/gloo/algorithms.h"

namespace lightship::collective {

// Sees one group's collectives on GPU memory through, on the backend's thread: by NCCL, or by Gloo
// on pinned copies.
//
// NCCL checks nothing and tells of no failure reliably. So as a rule the hosts exchange the call's
// description twice: to see that all ranks made the same call, and after the kernel, to see that
// none has aborted. LaunchBy says when they do not.
class GpuRunner {
 public:
  // The arguments must outlive it. `gloo` is null in a group of one.
  GpuRunner(GlooAlgorithms* gloo, const net::Cancellation& cancellation)
      : gloo_(gloo), cancellation_(cancellation) {}

  // Returns once the GPU has the result. Throws as `gloo` does. After a failure by NCCL, a kernel
  // may still be running on the tensors until GpuCall::Abandon has returned.
  absl::Status Run(const Collective& collective, CallPosition position);

 private:
  absl::Status RunStaged(const Collective& collective, CallPosition position);
  absl::Status RunByNccl(const Collective& collective, CallPosition position);

  GlooAlgorithms* const gloo_;
  const net::Cancellation& cancellation_;
  std::unique_ptr<cuda::Stream> stream_;  // For staging.
};

}  // namespace lightship::collective
