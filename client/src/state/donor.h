#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "client/src/state/chunk_server.h"
#include "client/src/state/heal_route.h"
#include "client/src/state/stream.h"
#include "lib/base/mutex.h"

namespace lightship::client {

// Serves a rank's state to joiners in the background, in whichever format the epoch has.
// Thread-safe. The calls that may join threads must be made with no mutex held that `failed` takes.
class Donor {
 public:
  // A serving thread calls `failed` when it cannot go on, with a LinkError if a joiner is to blame.
  explicit Donor(std::function<void(absl::Status)> failed) : failed_(std::move(failed)) {}

  // Each serves until EndRound, and the memory must not change meanwhile.
  absl::Status Offer(const HealRoute& route, uint64_t round, std::shared_ptr<ChunkSource> source)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Stream(const HealRoute& route, Snapshot snapshot) ABSL_LOCKS_EXCLUDED(mutex_);

  // For a joiner that passes the state on: blocks until the route's joiners have all of it, and
  // then ends the offer.
  absl::Status FinishPassingOn(const HealRoute& route) ABSL_LOCKS_EXCLUDED(mutex_);

  // A collective across replicas has started or ended. Any mutex may be held.
  void CountReduction(int change) ABSL_LOCKS_EXCLUDED(mutex_);

  // Once this returns, no memory is read. Joiners stay connected, for the epoch's next round.
  void EndRound() ABSL_LOCKS_EXCLUDED(mutex_);
  // Also closes the connections.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);
  // Stops for good.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // A server, and the port that must outlive it.
  struct Streaming {
    std::shared_ptr<net::DataPort> port;
    std::unique_ptr<StreamServer> server;
  };

  const std::function<void(absl::Status)> failed_;

  base::Mutex mutex_;
  std::shared_ptr<ChunkServer> chunks_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Streaming> stream_ ABSL_GUARDED_BY(mutex_);
  int reductions_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::client
