#include "client/src/healer.h"

#include <utility>

#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"

namespace lightship::client {

Healer::FetchResult Healer::Fetch(const HealRoute& route) {
  using Kind = FetchResult::Kind;
  const absl::StatusOr<Snapshot> snapshot =
      FetchSnapshot(route.key, route.donor, *route.cancellation, bytes_fetched_);
  if (!snapshot.ok()) {
    const bool no_room = absl::IsResourceExhausted(snapshot.status());
    return {no_room ? Kind::kCannotInstall : Kind::kTransferFailed, snapshot.status()};
  }
  const absl::Status installed = registry_.Install(*snapshot);
  return {installed.ok() ? Kind::kHealed : Kind::kCannotInstall, installed};
}

absl::StatusOr<std::vector<v1::StateHash>> Healer::Hash() const {
  ASSIGN_OR_RETURN(const std::vector<NamedHash> hashes, registry_.Hash());
  std::vector<v1::StateHash> list(hashes.size());
  for (size_t i = 0; i < list.size(); ++i) {
    list[i].set_name(hashes[i].name);
    list[i].set_hash(hashes[i].hash);
  }
  return list;
}

absl::Status Healer::Serve(std::shared_ptr<net::DataPort> port, const HealRoute& route,
                           Snapshot snapshot, std::function<void(absl::Status)> failed) {
  const base::MutexLock lock(mutex_);
  INVARIANT(serving_ == nullptr);
  auto server = std::make_unique<StateServer>(*port, route.key, route.joiners, std::move(snapshot),
                                              std::move(failed));
  serving_ = std::make_unique<Serving>(Serving{std::move(port), std::move(server)});
  return serving_->server->status();
}

bool Healer::serving() const {
  const base::MutexLock lock(mutex_);
  return serving_ != nullptr;
}

void Healer::StopServing() {
  std::unique_ptr<Serving> stopped;  // Outlives the lock, since destroying it joins threads.
  const base::MutexLock lock(mutex_);
  stopped = std::move(serving_);
}

}  // namespace lightship::client
