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

Job& Cluster::AddJob(JobSpec spec) {
  History& history = checker_.history(spec.job);
  return jobs_.emplace_back(world_, network_, data_, history, std::move(spec));
}

}  // namespace lightship::sim
