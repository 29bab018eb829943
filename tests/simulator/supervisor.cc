#include "tests/simulator/supervisor.h"

#include <algorithm>
#include <utility>

namespace lightship::sim {
namespace {

using Fate = Trainer::Fate;

bool Done(const Trainer* trainer) {
  return trainer->fate() == Fate::kFinished || trainer->fate() == Fate::kFinishedElsewhere;
}

}  // namespace

Supervisor::Supervisor(World& world, Job& job, int replicas)
    : world_(world), job_(job), unstarted_(replicas) {
  job_.on_exit = [this](Trainer& trainer) { OnExit(trainer); };
  for (int i = 0; i < replicas; ++i) {
    const Duration delay = world_.random.Between(0ms, world_.random.Percent(25) ? 5s : 200ms);
    world_.After(delay, nullptr, [this, i] {
      --unstarted_;
      // Names differ between jobs, so that a trace can be read.
      if (restarts()) job_.Start(absl::StrCat(job_.spec().job, i));
    });
  }
}

// Only a run_id tells a late arrival that there is nothing left to do.
bool Supervisor::restarts() const {
  const History& history = job_.history();
  return !history.finish || (!job_.spec().run_id.empty() && !history.wiped);
}

void Supervisor::OnExit(Trainer& trainer) {
  const Job::Replica& replica = job_.replicas().at(trainer.replica());
  if (trainer.fate() == Fate::kFinishedElsewhere) world_.Reach(Path::kFinishedElsewhere);
  if (trainer.fate() == Fate::kError && replica.name == bad_replica) {
    world_.Reach(Path::kSentAway);
  } else if (trainer.fate() == Fate::kError) {
    const bool restarted = std::cmp_greater(replica.launches, replica.ranks.size());
    job_.checker().OnError(trainer, trainer.error(), restarted);
  }
  ++restarting_;
  const Duration delay = world_.random.Between(10ms, world_.random.Percent(30) ? 4s : 500ms);
  world_.After(delay, nullptr, [this, &trainer] {
    --restarting_;
    Restart(trainer);
  });
}

void Supervisor::Restart(Trainer& trainer) {
  Job::Replica& replica = job_.replicas().at(trainer.replica());
  if (!restarts() || replica.ranks[trainer.lane()] != &trainer) return;
  if (job_.history().finish && Done(&trainer)) return;
  // The framework's own group cannot take in a new process.
  const bool alone = job_.spec().sharding != JobSpec::Sharding::kOwn && world_.random.Percent(50) &&
                     std::ranges::any_of(replica.ranks, &Trainer::alive);
  if (alone) return job_.StartRank(replica, trainer.lane());
  Replace(replica);
}

void Supervisor::Replace(Job::Replica& replica) {
  if (!restarts()) return;
  for (Trainer* old : replica.ranks) {
    if (world_.now() >= calm_since_ || world_.random.Percent(70)) {
      old->Kill();
    } else {
      world_.After(world_.random.Between(0s, 5s), nullptr, [old] { old->Kill(); });
    }
  }
  job_.Start(replica.name, world_.random.Below(3));
}

void Supervisor::Calm() {
  calm_since_ = world_.now();
  for (Trainer& trainer : job_.trainers())
    trainer.quirks() = {.batch_time = trainer.quirks().batch_time};
}

bool Supervisor::EverybodyCommits() {
  const auto commits = [&](const auto& entry) {
    if (excused_.contains(entry.first)) return true;
    return std::ranges::all_of(entry.second.ranks, [&](const Trainer* trainer) {
      return trainer->alive() && trainer->contributed_at() > calm_since_;
    });
  };
  const auto follows = [&](const auto& entry) {
    if (excused_.contains(entry.first) || !entry.second.joining.hot_spare) return true;
    return std::ranges::all_of(entry.second.ranks, [&](const Trainer* trainer) {
      return trainer->alive() && trainer->updated_at() > calm_since_;
    });
  };
  if (!std::ranges::all_of(job_.replicas(), follows)) return false;
  const size_t all = job_.replicas().size();
  const size_t most = job_.spec().settings.max_replicas();
  return unstarted_ == 0 && std::cmp_greater_equal(std::ranges::count_if(job_.replicas(), commits),
                                                   most == 0 ? all : std::min(all, most));
}

std::string Supervisor::Poll() {
  const History& history = job_.history();
  if (job_.spec().steps == kEndless) {
    if (!EverybodyCommits()) return "every replica to commit again";
    uint64_t highest = 0;
    for (const Trainer& trainer : job_.trainers())
      highest = std::max(highest, trainer.model().step);
    job_.spec().steps = highest + 2;
  }
  if (!history.finish) return "the job to finish";
  std::string waiting = unstarted_ + restarting_ > 0 && restarts() ? "a restart" : "";
  for (Trainer& trainer : job_.trainers()) {
    // Those that came too late are a new job, which nobody wants.
    const bool late = trainer.birth() == 0 || trainer.birth() >= history.finish->births_below();
    if (!restarts() && (late || history.wiped)) trainer.Kill();
    if (trainer.alive()) waiting = trainer.name() + " to exit";
  }
  return waiting;
}

}  // namespace lightship::sim
