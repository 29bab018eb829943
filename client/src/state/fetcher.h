#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/state/donor_link.h"
#include "client/src/state/heal_route.h"
#include "client/src/state/transfer.h"
#include "lib/base/mutex.h"
#include "lib/net/flow_tuner.h"

namespace lightship::client {

// A joiner's connections to its donors in one epoch, and the threads that use them. It adds
// connections for as long as that makes the state arrive faster. For the training thread, which has
// a connection of its own to the main donor.
class Fetcher {
 public:
  explicit Fetcher(HealRoute route);
  // Closes the connections and joins the threads. Any transfer must have been stopped.
  ~Fetcher();

  // The main donor's outline for a round, or nothing if its digest is `known`. DonorLink explains
  // `gpu`.
  absl::StatusOr<std::optional<Snapshot>> FetchOutline(uint64_t round, uint64_t known,
                                                       std::optional<Device> gpu);

  // Blocks until the transfer is complete. It fails only with the link to the main donor, or with
  // the route's cancellation. With `from_all`, the other donors help.
  absl::Status Complete(const std::shared_ptr<Transfer>& transfer, bool from_all);

  // Works on the transfer with the main donor alone, from GPU to GPU, if NCCL is ready in time. It
  // ends when that is complete, or for a rolling heal when the donor begins its collectives.
  absl::Status WorkByNccl(Transfer& transfer);

  // A main donor that passes the state on waits for this before it installs its own.
  absl::Status SayDone() { return main_.SayDone(); }

  // Has all the donors work on the transfer in the background, until it is complete or stopped.
  void Begin(std::shared_ptr<Transfer> transfer) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // How many of the threads should be at work.
  size_t wanted() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return fewest_ * tuner_.flows(); }
  void StartThreads() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work(size_t index) ABSL_LOCKS_EXCLUDED(mutex_);
  // Takes the measure of a thread's last batch, and says whether that thread is still wanted.
  bool AfterBatch(size_t index, net::FlowTuner::Sample sample) ABSL_LOCKS_EXCLUDED(mutex_);

  const HealRoute route_;
  const size_t fewest_;  // Of the connections in the background. There may be a multiple of these.
  DonorLink main_;
  net::Cancellation stop_;

  base::Mutex mutex_;
  base::CondVar changed_;
  std::shared_ptr<Transfer> latest_ ABSL_GUARDED_BY(mutex_);
  net::FlowTuner tuner_ ABSL_GUARDED_BY(mutex_){1};
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);  // None before the first Begin.
};

}  // namespace lightship::client
