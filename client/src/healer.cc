#include "client/src/healer.h"

#include <algorithm>
#include <utility>

#include "client/src/state/gpu_state.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"

namespace lightship::client {

using Use = StateRegistry::Use;

absl::Status Healer::Serve(const HealRoute& route, uint64_t round) {
  // Only its own donor gives a joiner per-replica state, and only when an epoch starts.
  const bool all = round == 0 && !route.joiners.empty();
  const Use use = !route.chunks ? Use::kStream : all ? Use::kServeAll : Use::kServeReplicated;
  absl::StatusOr<SavedState> saved = registry_.Save(use);
  RETURN_IF_ERROR(base::Annotate(saved.status(), "cannot save the state for a heal"));
  if (!route.chunks) return donor_.Stream(route, std::move(saved->snapshot));
  StartNcclFor(saved->snapshot, route);
  return donor_.Offer(route, round,
                      std::make_shared<ChunkSource>(std::move(saved->snapshot), saved->traits));
}

HealResult Healer::Fetch(const HealRoute& route, bool in_place) {
  return route.chunks ? joiner_.Fetch(route, in_place, donor_) : joiner_.FetchStream(route);
}

HealResult Healer::Roll(const HealRoute& route, uint64_t round, bool afresh) {
  return joiner_.Roll(route, round, afresh);
}

absl::Status Healer::StartHashing(std::optional<uint64_t> sample, bool beside) {
  ASSIGN_OR_RETURN(SavedState saved, registry_.Save(Use::kAudit));
  auto started = std::make_shared<Hashing>(std::move(saved), sample, beside);
  const base::MutexLock lock(mutex_);
  if (closed_) started->Cancel();
  hashing_ = std::move(started);
  return absl::OkStatus();
}

absl::StatusOr<Healer::Hashes> Healer::TakeHashes() {
  const std::shared_ptr<Hashing> started = hashing();
  const absl::StatusOr<std::vector<NamedHash>> taken = started->Take();
  {
    const base::MutexLock lock(mutex_);
    hashing_.reset();
  }
  RETURN_IF_ERROR(taken.status());
  Hashes hashes = {std::vector<v1::StateHash>(taken->size()), started->provisional()};
  for (size_t i = 0; i < taken->size(); ++i) {
    hashes.list[i].set_name((*taken)[i].name);
    hashes.list[i].set_hash((*taken)[i].hash);
  }
  return hashes;
}

bool Healer::EndRound() {
  {
    const base::MutexLock lock(mutex_);
    hashing_.reset();
  }
  donor_.EndRound();
  return joiner_.EndRound();
}

void Healer::Rest(bool whole) {
  donor_.Stop();
  joiner_.EndEpoch();
  if (whole) joiner_.Forget();
}

void Healer::Close() {
  {
    const base::MutexLock lock(mutex_);
    closed_ = true;
    if (hashing_ != nullptr) hashing_->Cancel();
  }
  donor_.Close();
  joiner_.Close();
}

v1::HealProgress Healer::progress() const {
  v1::HealProgress progress;
  progress.set_total(joiner_.total_bytes());
  progress.set_done(std::min(joiner_.done_bytes(), progress.total()));
  return progress;
}

std::shared_ptr<Hashing> Healer::hashing() {
  const base::MutexLock lock(mutex_);
  return hashing_;
}

}  // namespace lightship::client
