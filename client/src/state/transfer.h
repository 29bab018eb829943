#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/state/arrival.h"
#include "client/src/state/donor_link.h"
#include "client/src/state/gate.h"
#include "client/src/state/sweep.h"
#include "lib/base/mutex.h"

namespace lightship::client {

// One sweep within one round, which any number of threads carry out together, each over a link of
// its own. Thread-safe.
class Transfer {
 public:
  struct Terms {
    uint64_t round = 0;
    bool urgent = true;         // As in Request.
    bool only_compare = false;  // Nothing is fetched or kept.
    // If set, these are added to: the bytes that arrive, and those that arrive or are found equal.
    std::atomic<uint64_t>* received = nullptr;
    std::atomic<uint64_t>* done = nullptr;
  };
  struct Result {
    bool complete = false;
    Sweep::Place finished_up_to;
    uint64_t bytes_before = 0;  // Before that place.
    uint64_t total_bytes = 0;
    uint64_t differing_bytes = 0;  // Those that were fetched, or with only_compare would be.
  };

  Transfer(std::shared_ptr<Arrival> arrival, std::vector<Unit> units, Sweep::Place from,
           Terms terms);

  // Works until the sweep is complete or Stop is called, and then returns OK. After an error the
  // link's work is left to the others. The donor that gave the outline is the `main` one. Any other
  // must list its state alike, and is given up if it falls silent for `patience`. If `go_on` is
  // set, it is asked after each batch whether to take another.
  absl::Status Work(DonorLink& link, const net::Cancellation& cancellation, bool main,
                    Duration patience, const std::function<bool()>& go_on = nullptr);

  // The same for the main donor, with large batches whose bytes go by NCCL where both sides have
  // them on a GPU. The rank must not have begun the round's collectives. It returns OK with work
  // left if the communicator is not ready within `patience` of its being needed.
  absl::Status WorkByNccl(DonorLink& link, const net::Cancellation& cancellation,
                          collective::NcclGroup& nccl, Duration patience);

  bool complete() ABSL_LOCKS_EXCLUDED(mutex_);
  // Once this returns, the arrival is no longer used. It never waits for the network.
  Result Stop() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::StatusOr<std::optional<Sweep::Batch>> AwaitBatch(size_t compare_bytes, size_t fetch_bytes,
                                                         const net::Cancellation& cancellation)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Takes back a batch, with those of its chunks that are still to be fetched.
  absl::Status Return(Sweep::Batch batch, absl::StatusOr<Chunks> differing)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status FetchByNccl(DonorLink& link, Request request, collective::NcclGroup& nccl,
                           Chunks& missing);
  absl::StatusOr<Chunks> Compare(DonorLink& link, Request request, bool probe);
  absl::StatusOr<std::vector<bool>> AreEqual(DonorLink& link, const Request& request);
  absl::Status Fetch(DonorLink& link, Request request, Chunks& missing);

  const Terms terms_;
  const uint64_t digest_;
  Gate gate_;
  std::shared_ptr<Arrival> arrival_;  // Used only inside the gate.
  std::atomic<uint64_t> differing_bytes_ = 0;

  base::Mutex mutex_;
  base::CondVar changed_;
  Sweep sweep_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::client
