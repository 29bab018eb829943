#pragma once

#include <memory>
#include <optional>

#include "lib/collective/backend.h"
#include "lib/collective/cuda/stream.h"
#include "lib/collective/gloo/algorithms.h"
#include "lib/collective/nccl/algorithms.h"
#include "lib/collective/nccl/watchdog.h"

namespace lightship::collective {

// Runs one group's collectives on GPU memory: by NCCL, or by Gloo on pinned copies. One thread
// makes, uses and destroys it.
//
// NCCL checks nothing and tells of no failure reliably, so three small exchanges between the hosts
// surround each of its collectives. The first shows that all ranks made the same call and have
// their input. The second shows that all hold their NcclLock. The third shows that none has
// aborted.
class GpuRunner {
 public:
  // The arguments must outlive it. `gloo` is null in a group of one.
  GpuRunner(const GroupSpec& spec, GlooAlgorithms* gloo, const net::Cancellation& cancellation)
      : spec_(spec), gloo_(gloo), cancellation_(cancellation) {}
  GpuRunner(const GpuRunner&) = delete;
  GpuRunner& operator=(const GpuRunner&) = delete;

  // Aborts the communicator, and waits until the GPU has let go of all tensors. Fire the
  // cancellation first, which starts the watchdog.
  ~GpuRunner();

  // Returns once the GPU has the result. Throws as `gloo` does, and then nothing is running on the
  // tensors. After a returned error, a kernel may still be running on them until this is destroyed.
  absl::Status Run(const Collective& collective, CallPosition position);

 private:
  absl::Status RunStaged(const Collective& collective, CallPosition position);
  absl::Status RunByNccl(const Collective& collective, CallPosition position);
  void AcquireNcclLock();
  absl::Status Connect();
  int priority() const { return static_cast<int>(spec_.key.purpose); }

  const GroupSpec& spec_;
  GlooAlgorithms* const gloo_;
  const net::Cancellation& cancellation_;
  std::optional<AbortWatchdog> watchdog_;
  std::unique_ptr<cuda::Stream> stream_;
  std::optional<NcclAlgorithms> nccl_;
  std::optional<Communicator> communicator_;
};

}  // namespace lightship::collective
