#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "lib/base/clock.h"
#include "lightship/v1/quorum.pb.h"
#include "tests/simulator/random.h"

namespace lightship::sim {

inline constexpr uint64_t kEndless = std::numeric_limits<uint64_t>::max();

// How a replica joins. The replicas of one job may differ in this.
struct Joining {
  bool chunks = true;  // Trainers of the first release have none, change no quorum quickly, and
                       // have only `overlapped` below.
  bool overlapped = false;
  bool rolling = false;
  int rolling_rounds = 3;  // How many rounds of fetching each rank needs to catch up.
  bool last_heal_blocks = false;
  bool hot_spare = false;
};

inline Joining DrawJoining(Random& random) {
  const bool overlapped = random.Percent(50);
  if (random.Percent(15)) return {.chunks = false, .overlapped = overlapped};
  const bool rolling = random.Percent(50);
  return {.overlapped = overlapped && !rolling,
          .rolling = rolling,
          .rolling_rounds = random.Between(1, random.Percent(20) ? 12 : 4),
          .last_heal_blocks = rolling && random.Percent(25),
          .hot_spare = random.Percent(60)};
}

// The training program that a job's processes run.
struct JobSpec {
  // How the ranks of one replica talk to each other.
  enum class Sharding : uint8_t {
    kNone,
    kManaged,  // Through the replica's managed group, in each step and after each commit.
    kOwn,      // Through the framework's own group, which nothing can cancel.
  };

  std::string job = "job";
  std::string run_id;
  v1::Settings settings;
  uint64_t steps = kEndless;
  Duration compute = std::chrono::milliseconds(100);
  Duration heal = std::chrono::milliseconds(50);
  Duration reduction{};  // How long the bytes of a step's allreduce take to move.
  bool steady = false;   // Every step computes for just `compute`, and not for half of it or more.
  bool tests_links = true;  // Trainers of the first release do not.
  Duration lighthouse_timeout = std::chrono::minutes(10);
  Joining joining;     // Of the replicas that are started next.
  bool mixed = false;  // Each launch of a replica draws its own way of joining instead.
  // Or else the loop breaks off after `steps`, and the lighthouse is not told that beforehand.
  bool announces_end = true;
  // A hash that is taken beside the compute is then sometimes of no step's state.
  bool changes_state_in_steps = false;
  bool gradient_group = true;  // Or else it reduces over the lane's ordinary group.
  bool logs_between_steps = false;
  Sharding sharding = Sharding::kNone;
  uint64_t checkpoint_every = 4;
};

// One rank per replica, and the product's heartbeat_timeout. The other timeouts are shorter.
inline v1::Settings DefaultSettings() {
  v1::Settings settings;
  settings.set_ranks_per_replica(1);
  settings.set_min_replicas(1);
  settings.set_batches_per_replica(1);
  settings.set_heartbeat_timeout_ms(2000);
  settings.set_straggler_timeout_ms(5000);
  settings.set_restart_grace_ms(3000);
  settings.set_max_retries(10);
  settings.set_max_retries_unset(true);
  settings.set_retry_timeout_ms(600'000);
  return settings;
}

}  // namespace lightship::sim
