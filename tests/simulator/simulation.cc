#include "tests/simulator/simulation.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "tests/simulator/faults.h"
#include "tests/simulator/survival.h"

namespace lightship::sim {
namespace {

// From the last fault until every job must be over. A replica may be held back for most of it.
constexpr Duration kTimeToRecover = 7min;
constexpr Duration kPollInterval = 250ms;
// Above 32 replicas, quorums form only at ticks and ranks learn only some of their lane.
constexpr int kReplicasInLargeJob = 40;
constexpr uint64_t kSeedsPerLargeJob = 50;
// Of this many seeds, one has a replica that is bad for good, and one has only passing outages.
constexpr uint64_t kSeedsPerSurvivalRun = 25;

v1::Settings DrawSettings(Random& random, int replicas, int lanes) {
  v1::Settings settings;
  settings.set_ranks_per_replica(lanes);
  const int least = random.Percent(50) ? 1 : random.Between(1, replicas);
  settings.set_min_replicas(least);
  if (random.Percent(40)) settings.set_max_replicas(random.Between(least, replicas));
  if (random.Percent(50)) {
    settings.set_batches_per_replica(random.Between(1, 2));
  } else {
    settings.set_global_batches(random.Between(1, 7));
    settings.set_balance_by_speed(random.Percent(50));
  }
  settings.set_heartbeat_timeout_ms(random.Percent(20) ? 1000 : 2000);
  settings.set_straggler_timeout_ms(random.Between(2500, 5000));
  settings.set_restart_grace_ms(random.Between(0, 3000));
  settings.set_max_retries(random.Percent(20) ? 4 : 10);
  settings.set_max_retries_unset(random.Percent(80));
  settings.set_retry_timeout_ms(600'000);
  settings.set_audit_every(random.Between(0, 4));
  return settings;
}

JobSpec DrawJob(Random& random, std::string name, int replicas, int lanes) {
  static constexpr std::array kShardings = {JobSpec::Sharding::kNone, JobSpec::Sharding::kManaged,
                                            JobSpec::Sharding::kOwn, JobSpec::Sharding::kOwn};
  return {.job = std::move(name),
          .run_id = random.Percent(50) ? "run" : "",
          .settings = DrawSettings(random, replicas, lanes),
          // Some jobs finish while the faults go on.
          .steps = random.Percent(30) ? static_cast<uint64_t>(random.Between(1, 25)) : kEndless,
          .compute = random.Between(150ms, 700ms),
          .heal = random.Between(1ms, random.Percent(10) ? 12s : 300ms),
          .reduction = random.Percent(5) ? random.Between(0s, 7s) : 0s,
          .tests_links = random.Percent(90),
          .joining = DrawJoining(random),
          .mixed = random.Percent(30),
          .announces_end = random.Percent(85),
          .changes_state_in_steps = random.Percent(10),
          .gradient_group = random.Percent(70),
          .logs_between_steps = random.Percent(25),
          .sharding = lanes > 1 ? random.Pick(kShardings) : JobSpec::Sharding::kNone,
          .checkpoint_every = static_cast<uint64_t>(random.Between(1, 5))};
}

void AddJobs(Cluster& cluster, bool large, bool encrypt, std::deque<Supervisor>& supervisors) {
  World& world = cluster.world();
  Random& random = world.random;
  const int jobs = !large && random.Percent(10) ? 2 : 1;
  for (int i = 0; i < jobs; ++i) {
    int lanes = random.Percent(45) ? 1 : random.Percent(75) ? 2 : 3;
    int replicas = random.Percent(5) ? 1 : random.Between(2, lanes + jobs > 2 ? 3 : 5);
    if (large) {
      replicas = kReplicasInLargeJob;
      // A run has at most 64 machines, so there is a second lane only where ranks share nodes.
      lanes = std::min(lanes, cluster.sidecars().empty() ? 1 : 2);
    }
    JobSpec spec = DrawJob(random, i == 0 ? "x" : "y", replicas, lanes);
    spec.settings.set_encrypt(encrypt);
    world.Trace("job ", spec.job, ": ", replicas, " replicas, sharding ",
                static_cast<int>(spec.sharding), ", ", spec.steps, " steps");
    supervisors.emplace_back(world, cluster.AddJob(std::move(spec)), replicas);
  }
}

// Empty once every job is over.
std::string Poll(std::deque<Supervisor>& supervisors) {
  std::string waiting;
  for (Supervisor& supervisor : supervisors) {
    const std::string what = supervisor.Poll();
    if (!what.empty()) waiting = absl::StrCat(supervisor.job().spec().job, ": waiting for ", what);
  }
  return waiting;
}

}  // namespace

Outcome Simulate(uint64_t seed, std::ostream* trace, Fingerprint* fingerprint) {
  Cluster cluster(seed);
  if (seed % 8 == 0) cluster.config.answers_at_once = 1;
  if (seed % 7 < 2) cluster.config.most_ranks_stored_whole = seed % 7 * 3;
  World& world = cluster.world();
  Random& random = world.random;
  world.trace = trace;
  world.fingerprint = fingerprint;
  world.longest_latency = random.Between(1ms, 60ms);
  world.reset_connections = 50 * random.Between(0, 2);
  cluster.config.lease = random.Between(800ms, 2s);
  const int seats = random.Percent(25) ? 1 : random.Percent(85) ? 2 : 3;
  for (int seat = 0; seat < seats; ++seat) cluster.StartLighthouse(seat);
  cluster.known_seats = random.Percent(85) ? seats : 1;
  cluster.rotate_addresses = random.Percent(50);
  if (const uint64_t kind = seed % kSeedsPerSurvivalRun; kind == 7 || kind == 13) {
    JobSpec spec = DrawJob(random, "x", kHealthyReplicas, random.Between(1, 2));
    (kind == 7 ? RunWithBadReplica : RunThroughOutages)(cluster, std::move(spec));
    return {std::move(world.violations), world.reached};
  }
  const bool large = seed % kSeedsPerLargeJob == 0;
  if (random.Percent(30)) {
    cluster.bypass_sidecars = random.Percent(50);
    const int nodes = random.Between(1, large ? 10 : 3);
    for (int node = 0; node < nodes; ++node) cluster.StartSidecar(node);
  }
  std::deque<Supervisor> supervisors;
  AddJobs(cluster, large, /*encrypt=*/seed % 3 == 0, supervisors);

  if (random.Percent(90)) {
    cluster.on_event = [&](const protocol::Event& event) {
      if (event.kind != protocol::Event::Kind::kHeldBack) return;
      for (Supervisor& supervisor : supervisors) supervisor.Excuse(event.replica);
    };
  }

  const Time calm = world.now() + random.Between(5s, 35s);
  const Faults faults(cluster, supervisors, calm);
  world.At(calm, nullptr, [&] {
    world.Trace("the faults stop");
    for (Supervisor& supervisor : supervisors) supervisor.Calm();
  });
  for (std::string waiting; !(waiting = Poll(supervisors)).empty(); world.RunFor(kPollInterval)) {
    if (world.now() < calm + kTimeToRecover) continue;
    world.Violate(kProgress, waiting);
    break;
  }
  return {std::move(world.violations), world.reached};
}

}  // namespace lightship::sim
