#include "tests/simulator/cluster.h"

#include <utility>

namespace lightship::sim {

Cluster::Cluster(uint64_t seed) : world_(seed) {
  config.tick = 100ms;
  config.random = [this] { return world_.random.Next(); };
}

LighthouseHost& Cluster::StartLighthouse(size_t seat) {
  if (seat == seats_.size()) seats_.push_back(nullptr);
  LighthouseHost*& host = seats_.at(seat);
  if (host != nullptr) host->Kill();
  config.address = config.seat = absl::StrCat("L", seat);
  const LighthouseHost::Surroundings around{world_, network_, store_, checker_, on_event};
  host =
      &hosts_.emplace_back(around, config, host != nullptr ? host->machine() : world_.NewMachine());
  return *host;
}

SidecarHost& Cluster::StartSidecar(size_t node) {
  if (node == nodes_.size()) nodes_.push_back(nullptr);
  SidecarHost*& host = nodes_.at(node);
  if (host != nullptr) host->Kill();
  const Machines machine = host != nullptr ? host->machine() : world_.NewMachine();
  host = &sidecars_.emplace_back(world_, network_, absl::StrCat("S", node), machine,
                                 LighthouseAddresses());
  return *host;
}

Job& Cluster::AddJob(JobSpec spec) {
  History& history = checker_.history(spec.job);
  return jobs_.emplace_back(world_, network_, data_, history, std::move(spec),
                            [this] { return Place(); });
}

std::vector<std::string> Cluster::LighthouseAddresses() {
  std::vector<std::string> addresses;
  const size_t first = rotate_addresses ? world_.random.Below(known_seats) : 0;
  for (size_t i = 0; i < known_seats; ++i) {
    addresses.push_back(absl::StrCat("L", (first + i) % known_seats));
  }
  return addresses;
}

Placement Cluster::Place() {
  if (nodes_.empty()) return {world_.NewMachine(), LighthouseAddresses()};
  const SidecarHost& sidecar = *world_.random.Pick(nodes_);
  Placement placement{sidecar.machine()};
  if (bypass_sidecars) placement.addresses = LighthouseAddresses();
  placement.addresses.insert(placement.addresses.begin(), sidecar.name());
  return placement;
}

}  // namespace lightship::sim
