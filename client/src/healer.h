#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/state/donor.h"
#include "client/src/state/hashing.h"
#include "client/src/state/heal_route.h"
#include "client/src/state/joiner.h"
#include "client/src/state/registry.h"
#include "lib/base/mutex.h"
#include "lightship/v1/session.pb.h"

namespace lightship::client {

// Owns the state that a rank has registered, and the parts that serve it to joiners, replace it
// with the donors', and hash it for audits. It reports what happened, and leaves the votes to its
// caller.
//
// It is for the training thread, except where noted. It runs the user's callbacks and joins
// threads, so no mutex may be held.
class Healer {
 public:
  struct Hashes {
    std::vector<v1::StateHash> list;
    bool provisional = false;  // As in Hashing.
  };

  // Donor says who calls `serve_failed`.
  explicit Healer(std::function<void(absl::Status)> serve_failed)
      : donor_(std::move(serve_failed)), joiner_(registry_) {}

  // This one needs no mutex let go of.
  StateRegistry& registry() { return registry_; }

  // Each of the next four may leave work in the background, which uses the state until EndRound.

  absl::Status Serve(const HealRoute& route, uint64_t round);
  // With `in_place`, the rank's own state is worth nothing, and may be overwritten as it arrives.
  HealResult Fetch(const HealRoute& route, bool in_place);
  HealResult Roll(const HealRoute& route, uint64_t round, bool afresh);
  // Hashing gives the meaning of the arguments.
  absl::Status StartHashing(std::optional<uint64_t> sample, bool beside)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Blocks for the result of StartHashing, in the form in which a rank reports it.
  absl::StatusOr<Hashes> TakeHashes() ABSL_LOCKS_EXCLUDED(mutex_);

  // Once this returns, the state may change. True if a rolling heal has caught up.
  bool EndRound() ABSL_LOCKS_EXCLUDED(mutex_);
  // Before a vote: whether it has caught up already.
  bool CaughtUpEarly() { return joiner_.EndRoundIfComplete(); }
  // Closes the connections of a heal. With `whole`, it also frees what a failed one has staged.
  void Rest(bool whole);

  // Any thread may call the rest, and all but Close with any mutex held.

  // Ends all work in the background, for good.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);
  void CountReduction(int change) { donor_.CountReduction(change); }
  uint64_t bytes_fetched() const { return joiner_.received_bytes(); }
  v1::HealProgress progress() const;

 private:
  std::shared_ptr<Hashing> hashing() ABSL_LOCKS_EXCLUDED(mutex_);

  StateRegistry registry_;
  Donor donor_;
  Joiner joiner_;

  base::Mutex mutex_;
  std::shared_ptr<Hashing> hashing_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::client
