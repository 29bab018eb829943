#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/state/arrival.h"
#include "client/src/state/catch_up.h"
#include "client/src/state/donor.h"
#include "client/src/state/fetcher.h"
#include "client/src/state/heal_route.h"
#include "client/src/state/registry.h"
#include "lib/base/mutex.h"

namespace lightship::client {

struct HealResult {
  enum class Kind : uint8_t {
    kDone,
    kTransferFailed,  // Nothing was installed, and another try may succeed.
    kCannotInstall,   // Another try would fail too. The state may be half installed.
  };

  Kind kind = Kind::kDone;
  absl::Status error = {};
  // After a heal in place: the replicated tensors that still differed.
  std::vector<std::string> differed = {};
};

// Brings a rank's registered state to that of its donors. It is for the training thread, except
// where noted. It runs the user's callbacks, so no mutex may be held.
class Joiner {
 public:
  // `registry` must outlive this.
  explicit Joiner(const StateRegistry& registry) : registry_(registry) {}

  // Each blocks until the whole state has been received and installed, or that fails. The first is
  // for an epoch without chunks. What the second has staged by then is kept for the next try.
  // `own_donor` passes the state on as it arrives, if the route says so.
  HealResult FetchStream(const HealRoute& route);
  HealResult Fetch(const HealRoute& route, bool in_place, Donor& own_donor);

  // One round of a rolling heal. Blocks to load what is not in the large tensors, and to fetch
  // those by NCCL until the donor begins its collectives. It goes on with them in the background,
  // over the data port, until EndRound. With `afresh`, the rank has missed updates.
  HealResult Roll(const HealRoute& route, uint64_t round, bool afresh);
  // Once this returns, no memory is written. True if a rolling heal has caught up.
  bool EndRound() ABSL_LOCKS_EXCLUDED(mutex_);
  // The same if the round's sweep is complete already. Otherwise it goes on, and this is false.
  bool EndRoundIfComplete() ABSL_LOCKS_EXCLUDED(mutex_);

  // Closes the epoch's connections.
  void EndEpoch() { fetcher_.reset(); }
  // Frees what a failed heal has staged.
  void Forget() { unfinished_.reset(); }

  // Any thread may call the rest.

  // Ends any writing in the background, for good.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

  // The bytes of tensors received so far, over all heals.
  uint64_t received_bytes() const { return received_; }
  // Of the latest heal, as in v1::HealProgress.
  uint64_t done_bytes() const { return done_; }
  uint64_t total_bytes() const { return total_; }

 private:
  absl::Status CheckRoomFor(const std::shared_ptr<Arrival>& arrival);
  absl::StatusOr<Transfer::Result> Complete(const std::shared_ptr<Arrival>& arrival,
                                            std::vector<Strand> strands, Transfer::Terms terms,
                                            bool replicated);
  absl::Status CompleteOnGpu(const std::shared_ptr<Arrival>& arrival, std::vector<Strand>& strands,
                             Transfer::Terms terms);
  // This rank's GPU, if the state is to go there by NCCL.
  std::optional<Device> GpuFor(const SavedState& own, const HealRoute& route) const;
  HealResult Align(const Snapshot& outline, SavedState own, bool afresh);

  const StateRegistry& registry_;
  std::atomic<uint64_t> received_ = 0;
  std::atomic<uint64_t> done_ = 0;
  std::atomic<uint64_t> total_ = 0;
  std::optional<Fetcher> fetcher_;
  std::shared_ptr<Arrival> unfinished_;

  int nccl_failures_ = 0;  // Of heals in a row.

  CatchUp catch_up_;
  bool in_rolling_round_ = false;
  bool lacks_per_replica_ = false;
  bool donor_has_gpu_ = false;  // By its latest outline.
  // Loading the donor's outline has not given this rank the same, so it is not tried in each round.
  bool cannot_align_ = false;

  base::Mutex mutex_;
  std::shared_ptr<Transfer> background_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::client
