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

void Healer::Serve(std::shared_ptr<net::DataPort> port, const HealRoute& route, Snapshot snapshot,
                   std::function<void(absl::Status)> failed) {
  const base::MutexLock lock(mutex_);
  INVARIANT(server_ == nullptr);
  port_ = std::move(port);
  server_ = std::make_unique<StateServer>(*port_, route.key, route.joiners, std::move(snapshot),
                                          std::move(failed));
}

bool Healer::serving() const {
  const base::MutexLock lock(mutex_);
  return server_ != nullptr;
}

void Healer::StopServing() {
  // These outlive the lock, and are destroyed from the last to the first.
  std::shared_ptr<net::DataPort> port;
  std::unique_ptr<StateServer> server;
  const base::MutexLock lock(mutex_);
  port = std::move(port_);
  server = std::move(server_);
}

}  // namespace lightship::client
