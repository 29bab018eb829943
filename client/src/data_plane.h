#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/src/config.h"
#include "client/src/epoch_groups.h"
#include "client/src/state/heal_route.h"
#include "lib/base/mutex.h"
#include "lib/collective/backend.h"
#include "lib/collective/promise.h"
#include "lib/net/data_port.h"

namespace lightship::client {

// Checks that the configured backend and any TLS can be loaded, listens on the data port, and fills
// in the port's address in `config`. If the host is not configured, it is the one that reaches a
// lighthouse, and this blocks until a lighthouse's name resolves.
absl::StatusOr<std::unique_ptr<net::DataPort>> OpenDataPort(Config& config);

// Owns a rank's data port and the process groups that run over it. It knows nothing of steps or
// votes: it runs the collectives that it is given, and cancels groups when told to.
//
// Thread-safe. It calls no callback and joins no thread while it holds its mutex, so its methods
// may be called under RankDriver's mutex unless they say otherwise.
class DataPlane {
 public:
  // Both are called with no mutex held.
  struct Hooks {
    std::function<void(const absl::Status&)> gpu_failed;  // As NcclRank::failed.
    std::function<void(const std::string&)> abort_hung;   // As in AbortWatchdog.
  };

  // `config` must outlive this.
  DataPlane(const Config& config, std::unique_ptr<net::DataPort> port, Hooks hooks);

  // Sets up the groups for a new quorum. No collective may be running. Returns groups that are no
  // longer needed, if any. Destroying them joins their threads, so the caller does that with no
  // mutex held, and before the next collective.
  [[nodiscard]] std::unique_ptr<EpochGroups> StartEpoch(const v1::Quorum& quorum)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // True from the first StartEpoch until Close.
  bool has_groups() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Readies a valid collective on a GPU for Submit. All of a rank's must be on the same GPU. CUDA
  // may block, so no mutex may be held.
  absl::Status PrepareForGpu(collective::Collective& collective, bool may_use_nccl);
  // Says that the lane's collectives will be on this GPU, so that NCCL can be set up ahead of them.
  // No mutex may be held.
  void ExpectGpu(int index) ABSL_LOCKS_EXCLUDED(mutex_);
  // For the training thread, before each attempt. No mutex may be held.
  void BeforeAttempt() const;
  bool lane_uses_nccl() const ABSL_LOCKS_EXCLUDED(mutex_);
  // As NcclGroup's. Submit does it too.
  void EndEarlyServing() ABSL_LOCKS_EXCLUDED(mutex_);
  // TestNcclLink with another member of the latest epoch. No mutex may be held.
  absl::Status TestNccl(const net::Peer& peer, Time deadline, const net::Cancellation& cancellation)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Makes a promise whose continuations run on the group's continuation thread, which is the same
  // in every epoch.
  collective::Promise MakePromise(protocol::Group group) const;

  // Queues a collective as Backend::Submit does. Requires has_groups().
  absl::Status Submit(protocol::Group group, const collective::Collective& collective,
                      collective::CallPosition position, collective::Backend::Done done)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // The bytes that collectives have received from other replicas so far, but not by NCCL.
  uint64_t lane_bytes() const { return lane_bytes_; }

  // What a heal in the current epoch needs. Requires has_groups().
  HealRoute heal_route() const ABSL_LOCKS_EXCLUDED(mutex_);

  // These fail the running collectives and all later ones of the epoch, and do not block.
  // CancelLane covers both lane groups, and any heal that is being fetched.
  void CancelLane(const absl::Status& why, bool well) ABSL_LOCKS_EXCLUDED(mutex_);
  void CancelReplica(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mutex_);
  void CancelAll() ABSL_LOCKS_EXCLUDED(mutex_);

  // Destroys the groups and then closes the port. It joins threads, so no mutex may be held.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const Config& config_;
  const collective::NcclRank nccl_;
  std::atomic<collective::cuda::Gpu*> expected_gpu_ = nullptr;
  std::atomic<int> gpu_index_ = -1;  // The GPU of the first collective that was on one.
  std::atomic<uint64_t> lane_bytes_ = 0;

  mutable base::Mutex mutex_;
  // Shared with the groups and the state server, which another thread may still be destroying when
  // Close runs.
  std::shared_ptr<net::DataPort> port_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<EpochGroups> groups_ ABSL_GUARDED_BY(mutex_);
  // Those of the epoch before, whose threads exit by themselves and are joined an epoch later.
  std::unique_ptr<EpochGroups> retired_ ABSL_GUARDED_BY(mutex_);

  // Destroying these runs the continuations that are still queued, so they go first.
  std::array<std::shared_ptr<collective::ContinuationThread>, protocol::kGroupCount> continuations_;
};

}  // namespace lightship::client
