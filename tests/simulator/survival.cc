#include "tests/simulator/survival.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "lib/protocol/common/messages.h"
#include "tests/simulator/supervisor.h"

namespace lightship::sim {
namespace {

using EventKind = protocol::Event::Kind;

constexpr const char* kBadReplica = "bad";
constexpr int kTimeoutsInWindow = 20;
constexpr double kLeastShareOfSteps = 0.9;

// A job whose healthy replicas have all committed together, and a log of its commits since.
class HealthyJob {
 public:
  HealthyJob(Cluster& cluster, JobSpec spec)
      : world_(cluster.world()),
        job_(cluster.AddJob(std::move(spec))),
        supervisor_(world_, job_, kHealthyReplicas) {
    supervisor_.bad_replica = kBadReplica;
    cluster.on_event = [this](const protocol::Event& event) { OnEvent(event); };
    AwaitCommit(5min, "the start");
    commits_.clear();
    for (const Trainer& trainer : job_.trainers()) healthy_.emplace_back(&trainer, trainer.heals());
  }

  Job& job() { return job_; }
  Time found_at() const { return found_at_; }
  Machines MachinesOf(const std::string& replica) {
    Machines machines = 0;
    for (const Placement& place : job_.replicas().at(replica).placements) machines |= place.machine;
    return machines;
  }

  // Runs until each healthy replica has contributed to another commit.
  void AwaitCommit(Duration most, const char* after) {
    const Time start = world_.now();
    const auto committed = [&](const auto& entry) {
      return entry.second.ranks[0]->contributed_at() > start;
    };
    while (std::ranges::count_if(job_.replicas(), committed) < kHealthyReplicas) {
      if (world_.now() - start > most) {
        return world_.Violate(kBoundedCost,
                              absl::StrCat("no commit ", most / 1ms, " ms after ", after));
      }
      world_.RunFor(100ms);
    }
  }

  void CheckSurvival() const {
    for (const auto& [trainer, heals] : healthy_) {
      if (!trainer->alive()) world_.Violate(kHealthyGoOn, trainer->name() + " has exited");
      if (trainer->heals() > heals)
        world_.Violate(kNoNeedlessHeal, trainer->name() + " was healed");
    }
  }

  // Compares the commits in each stretch of this length since the finding with those that the
  // healthy replicas make when they are left alone.
  void CheckCost(Duration window) const {
    Duration alone{};
    int64_t steps_alone = 0;
    for (size_t i = 1; i < commits_.size(); ++i) {
      if (!commits_[i].undisturbed || commits_[i].epoch != commits_[i - 1].epoch) continue;
      alone += commits_[i].at - commits_[i - 1].at;
      ++steps_alone;
    }
    if (steps_alone == 0) return world_.Violate(kBoundedCost, "the healthy were never left alone");
    const double usual = InSeconds(window) / InSeconds(alone / steps_alone);
    const auto after = [&](Time time) {
      return std::ranges::upper_bound(commits_, time, {}, &Commit::at);
    };
    // The worst stretch starts at the finding, or just after a commit.
    for (Time start = found_at_; start + window <= world_.now(); start = after(start)->at) {
      const auto steps = after(start + window) - after(start);
      if (static_cast<double>(steps) >= kLeastShareOfSteps * usual) continue;
      return world_.Violate(kBoundedCost,
                            absl::StrCat(steps, " commits of ", usual, " from ",
                                         InSeconds(start.time_since_epoch()), " s on"));
    }
  }

 private:
  struct Commit {
    Time at;
    uint64_t epoch = 0;
    bool undisturbed = false;  // The bad replica was no member.
  };

  void OnEvent(const protocol::Event& event) {
    const auto& members = job_.history().latest.members();
    const bool bad_is_member = std::ranges::count(members, kBadReplica, &v1::Member::replica) > 0;
    if (event.kind == EventKind::kCommitted) {
      commits_.push_back({world_.now(), event.epoch, !bad_is_member});
    } else if (event.kind == EventKind::kRolledBack || event.kind == EventKind::kFailed ||
               event.kind == EventKind::kFinished) {
      world_.Violate(kHealthyGoOn, event.text);
    } else if (event.replica == kBadReplica &&
               ((event.kind == EventKind::kLost && bad_is_member) ||
                event.kind == EventKind::kHeldBack || event.kind == EventKind::kDiverged)) {
      found_at_ = std::min(found_at_, world_.now());
    }
  }

  World& world_;
  Job& job_;
  Supervisor supervisor_;
  std::vector<std::pair<const Trainer*, int>> healthy_;  // Each with its heals at the start.
  std::vector<Commit> commits_;
  Time found_at_ = kNever;
};

JobSpec MakeHealthy(JobSpec spec) {
  spec.steps = kEndless;
  spec.steady = true;
  spec.announces_end = true;
  spec.tests_links = true;
  spec.settings.set_max_replicas(0);
  spec.settings.set_max_retries_unset(true);
  return spec;
}

// Gives the bad replica a flaw of its processes, or one of its network.
void Spoil(World& world, Job::Replica& replica, Machines machines) {
  static constexpr std::array kFlaws = {
      Flaw::kOtherCollectives, Flaw::kVetoes,         Flaw::kBreaksLinks,
      Flaw::kBadMemory,        Flaw::kHangs,          Flaw::kDiesInHeals,
      Flaw::kDiesInSteps,      Flaw::kFreezesInSteps, Flaw::kShortLoop};
  if (world.random.Percent(70)) {
    replica.flaw = world.random.Pick(kFlaws);
    world.Trace("FAULT: flaw ", static_cast<int>(replica.flaw));
    // These show only in a process that joins.
    if (replica.flaw == Flaw::kDiesInHeals || replica.flaw == Flaw::kShortLoop) {
      for (Trainer* rank : replica.ranks) rank->Kill();
    }
    return;
  }
  const Traffic traffic = world.random.Percent(50) ? Traffic::kSmallData : Traffic::kLargeData;
  const int ways = world.random.Between(1, 3);
  world.Trace("FAULT: traffic ", static_cast<int>(traffic), " is cut, ways ", ways);
  if ((ways & 1) != 0) world.Cut(machines, ~machines, 24h, traffic);
  if ((ways & 2) != 0) world.Cut(~machines, machines, 24h, traffic);
}

}  // namespace

void RunWithBadReplica(Cluster& cluster, JobSpec spec) {
  World& world = cluster.world();
  const Duration timeout = 1ms * spec.settings.straggler_timeout_ms();
  // One more try costs a heal, a step and a timeout, so the bound needs the first two to be short.
  spec.compute = std::min(spec.compute, timeout / 10);
  spec.heal = std::min(spec.heal, timeout / 10);
  spec.reduction = 0s;
  // As the manual asks, heartbeat_timeout is at most half of that timeout.
  v1::Settings& settings = spec.settings;
  settings.set_heartbeat_timeout_ms(
      std::min(settings.heartbeat_timeout_ms(), settings.straggler_timeout_ms() / 2));
  world.longest_latency = std::min(world.longest_latency, timeout / 200);
  spec.settings.set_audit_every(std::max(spec.settings.audit_every(), 1U));
  if (world.random.Percent(30)) spec.settings.set_retry_timeout_ms(30'000);
  HealthyJob healthy(cluster, MakeHealthy(std::move(spec)));
  Job::Replica& bad = healthy.job().Start(kBadReplica);
  // It is bad when it arrives, or goes bad as a member.
  if (world.random.Percent(50)) world.RunFor(world.random.Between(0s, 5s));
  Spoil(world, bad, healthy.MachinesOf(kBadReplica));

  const Duration window = kTimeoutsInWindow * timeout;
  world.RunFor(window);
  if (healthy.found_at() == kNever) return world.Violate(kHealthyGoOn, "it was never found out");
  world.RunFor(window + window / 2);
  healthy.CheckSurvival();
  healthy.CheckCost(window);
}

void RunThroughOutages(Cluster& cluster, JobSpec spec) {
  World& world = cluster.world();
  Random& random = world.random;
  const Duration timeout = 1ms * spec.settings.straggler_timeout_ms();
  const Duration compute = spec.compute;
  const bool may_train_alone = spec.settings.min_replicas() == 1;
  // Those that return last find the others waiting, which takes a link test and a step to mend.
  const Duration to_recover = timeout + cluster.config.lease +
                              3 * protocol::ConnectTimeout(spec.settings) +
                              2 * (spec.compute + spec.reduction);
  HealthyJob healthy(cluster, MakeHealthy(std::move(spec)));
  Machines lighthouses = 0;
  for (const LighthouseHost* host : cluster.lighthouses()) lighthouses |= host->machine();

  for (int outages = random.Between(1, 3); outages > 0; --outages) {
    world.RunFor(random.Between(0s, 1s));
    Duration length = random.Between(1s, random.Percent(20) ? 60s : 10s);
    const int kind = random.Below(4);
    // A replica that may train alone does so once a stall and then the retries have each lasted for
    // straggler_timeout.
    if (kind == 0 && may_train_alone) length = std::min(length, 2 * timeout - 1s);
    // A replica whose data come just as that timeout runs out cannot be told from a straggler.
    if (kind == 0 && length > timeout - compute - 500ms) length = std::max(length, timeout + 500ms);
    world.Trace("FAULT: outage ", kind, " for ", length / 1ms, " ms");
    if (kind == 0) {
      const Traffic traffic = random.Percent(50) ? Traffic::kSmallData : Traffic::kLargeData;
      for (const auto& [name, replica] : healthy.job().replicas()) {
        world.Cut(healthy.MachinesOf(name), ~healthy.MachinesOf(name), length, traffic);
      }
    } else if (kind == 1) {
      world.Cut(~Machines{0}, ~Machines{0}, length);
    } else if (kind == 2) {
      // The way back opens for one replica after another, within a second.
      for (const auto& [name, replica] : healthy.job().replicas()) {
        const Duration own = length - random.Between(0s, std::min<Duration>(1s, length / 4));
        world.Cut(lighthouses, healthy.MachinesOf(name), own);
        world.Cut(healthy.MachinesOf(name), lighthouses, own);
      }
    } else {
      world.Cut(~Machines{0}, cluster.store().machine(), length);
    }
    world.RunFor(length);
    healthy.AwaitCommit(to_recover, "an outage");
  }
  healthy.CheckSurvival();
}

}  // namespace lightship::sim
