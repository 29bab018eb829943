#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/heal_route.h"
#include "client/src/state/registry.h"
#include "client/src/state/transfer.h"
#include "lib/base/mutex.h"
#include "lightship/v1/session.pb.h"

namespace lightship::client {

// Owns the state that a rank has registered. It serves that state to joiners, replaces it with a
// donor's, and hashes it for audits. It reports what happened, and leaves the votes to its caller.
class Healer {
 public:
  struct FetchResult {
    enum class Kind : uint8_t {
      kHealed,
      kTransferFailed,  // The registered state is unchanged, and another heal may succeed.
      kCannotInstall,   // Another heal would fail too. The state may be half installed.
    };

    Kind kind = Kind::kHealed;
    absl::Status error;
  };

  // For the training thread only. Capture, Fetch and Hash run the user's callbacks, so no mutex may
  // be held around them.

  StateRegistry& registry() { return registry_; }

  // Takes the snapshot that Serve sends.
  absl::StatusOr<Snapshot> Capture() const { return registry_.Capture(); }

  // Blocks until the state of the route's donor has been received and installed, or that fails.
  FetchResult Fetch(const HealRoute& route);

  // Hashes the replicated state, in the form in which a rank reports it.
  absl::StatusOr<std::vector<v1::StateHash>> Hash() const;

  // The rest is thread-safe.

  // Sends `snapshot` to the route's joiners in the background, until StopServing. The registered
  // state must not change meanwhile. `failed` is called as StateServer describes. Does not block.
  // After an error, too, StopServing must follow.
  absl::Status Serve(std::shared_ptr<net::DataPort> port, const HealRoute& route, Snapshot snapshot,
                     std::function<void(absl::Status)> failed) ABSL_LOCKS_EXCLUDED(mutex_);
  bool serving() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Joins the serving threads, so the caller must hold no mutex that `failed` takes.
  void StopServing() ABSL_LOCKS_EXCLUDED(mutex_);

  // The bytes received so far, over all heals.
  uint64_t bytes_fetched() const { return bytes_fetched_; }

 private:
  // A server, and the port that must outlive it.
  struct Serving {
    std::shared_ptr<net::DataPort> port;
    std::unique_ptr<StateServer> server;
  };

  StateRegistry registry_;
  std::atomic<uint64_t> bytes_fetched_ = 0;

  mutable base::Mutex mutex_;
  std::unique_ptr<Serving> serving_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship::client
