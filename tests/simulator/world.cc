#include "tests/simulator/world.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_format.h"
#include "lib/base/invariant.h"

namespace lightship::sim {

Machines World::NewMachine() {
  INVARIANT(machines_ < std::numeric_limits<Machines>::digits);
  return Machines{1} << machines_++;
}

void World::Cut(Machines from, Machines to, Duration length, Traffic traffic) {
  std::erase_if(partitions_, [&](const Partition& partition) { return partition.until <= now(); });
  partitions_.push_back({from, to, now() + length, traffic});
}

Time World::OpenAt(Machines from, Machines to, Traffic traffic) const {
  Time open = now();
  for (const Partition& partition : partitions_) {
    if ((partition.from & from) != 0 && (partition.to & to) != 0 && partition.traffic <= traffic) {
      open = std::max(open, partition.until);
    }
  }
  return open;
}

Duration World::Latency() {
  return random.Between(100us, random.Percent(weather.slow_messages) ? 700ms : longest_latency);
}

void World::Violate(const char* promise, const std::string& detail) {
  if (std::ranges::count(violations, promise, &Violation::promise) > 0) return;
  Trace("VIOLATION of \"", promise, "\": ", detail);
  violations.push_back({promise, detail});
}

void World::WriteTrace(const std::string& line) {
  const std::chrono::duration<double> time = now().time_since_epoch();
  *trace << absl::StrFormat("%9.4f %s\n", time.count(), line);
}

}  // namespace lightship::sim
