#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "tests/chaos/cluster.h"

namespace lightship::test {

struct Fault {
  std::string what;
  std::function<void()> begin;
  std::function<void()> end;
  std::chrono::milliseconds length{};  // If it is 0, one is drawn.
  std::chrono::milliseconds from{};    // From the start of its episode.

  std::chrono::milliseconds until() const { return from + length; }
};

// Generates faults that depend on the seed alone. It goes through all kinds before repeating one.
//
// An episode kills at most one replica of a job, so one with min_replicas 2 never loses its state.
class FaultGenerator {
 public:
  // The jobs have the same replicas.
  FaultGenerator(uint64_t seed, Cluster& cluster, std::vector<Job*> jobs, Names replicas);

  // Returns one to three faults, but at most `most`, which may overlap.
  std::vector<Fault> NextEpisode(size_t most);

 private:
  // Makes a fault of one kind. Returns nothing if the victim that it draws has a fault already.
  using Maker = std::function<std::optional<Fault>()>;

  std::optional<Fault> SignalService(const std::string& kind, const Names& hosts, int signal);
  std::optional<Fault> SignalTrainer(int signal);
  std::optional<Fault> Partition(const Names& these, const Names& those, bool one_way);
  Fault Isolate(const Names& hosts, const std::string& harm);
  std::optional<Fault> LimitRate();
  Fault Outage();
  Fault Cutting(const std::string& what, const std::vector<Network::Direction>& ways,
                const std::string& harm = Network::kDropAll);

  // This avoids the standard distributions, whose results differ between libraries.
  size_t Below(size_t limit) { return random_() % limit; }
  const std::string& AnyOf(const Names& names) { return names[Below(names.size())]; }

  std::mt19937_64 random_;
  Cluster& cluster_;
  const std::vector<Job*> jobs_;
  const Names replicas_;
  std::vector<Maker> kinds_;
  std::vector<Maker> unused_kinds_;
  std::set<std::string> victims_;  // Of this episode.
};

}  // namespace lightship::test
