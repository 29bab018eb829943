#include "tests/simulator/faults.h"

#include <algorithm>
#include <array>

namespace lightship::sim {

Faults::Faults(Cluster& cluster, std::deque<Supervisor>& supervisors, Time until)
    : cluster_(cluster),
      world_(cluster.world()),
      random_(world_.random),
      supervisors_(supervisors),
      until_(until),
      longest_gap_(random_.Between(500ms, 5s)) {
  struct Kind {
    Fault fault;
    int percent_of_runs;
  };
  static constexpr std::array<Kind, 28> kKinds = {{
      {&Faults::CrashRank, 30},
      {&Faults::CrashReplica, 25},
      {&Faults::CrashJob, 10},
      {&Faults::ReplaceReplica, 15},
      {&Faults::FreezeRank, 30},
      {&Faults::FreezeReplica, 15},
      {&Faults::BreakStream, 30},
      {&Faults::Misbehave, 35},
      {&Faults::Hang, 20},
      {&Faults::Drain, 25},
      {&Faults::DrainByOperator, 20},
      {&Faults::Cordon, 20},
      {&Faults::FlipBit, 12},
      {&Faults::AskForAudit, 10},
      {&Faults::CrashLighthouse, 45},
      {&Faults::ResignLighthouse, 20},
      {&Faults::FreezeLighthouse, 30},
      {&Faults::CutOffLighthouse, 30},
      {&Faults::SplitLighthouses, 30},
      {&Faults::Partition, 30},
      {&Faults::CutData, 25},
      {&Faults::SlowDown, 25},
      {&Faults::StoreOutage, 25},
      {&Faults::WipeStore, 5},
      {&Faults::LoseRefusal, 15},
      {&Faults::DozeThroughFailover, 20},
      {&Faults::FailAfterPreparedEnding, 15},
      {&Faults::ChangeWeather, 40},
  }};
  if (!cluster_.sidecars().empty()) {
    for (const Fault fault :
         {&Faults::CrashSidecar, &Faults::FreezeSidecar, &Faults::BreakSidecarStream}) {
      if (random_.Percent(50)) kinds_.push_back(fault);
    }
  }
  const size_t sidecar_kinds = kinds_.size();
  while (kinds_.size() == sidecar_kinds) {
    for (const Kind& kind : kKinds) {
      if (random_.Percent(kind.percent_of_runs)) kinds_.push_back(kind.fault);
    }
  }
  world_.on_moment = [this](Moment moment, Process& process) { OnMoment(moment, process); };
  world_.At(until_, nullptr, [this] { world_.weather = {}; });
  Plan();
}

void Faults::Plan() {
  world_.After(random_.Between(0ms, longest_gap_), nullptr, [this] {
    if (world_.now() >= until_) return;
    const Fault fault = random_.Pick(kinds_);
    if (random_.Percent(40)) {
      Strike(fault, nullptr);
    } else {
      static constexpr std::array kMoments = {Moment::kVote,     Moment::kCommit,
                                              Moment::kCommit,   Moment::kRecordWrite,
                                              Moment::kTakeover, Moment::kHeal};
      ambushes_.push_back({random_.Pick(kMoments), fault});
    }
    Plan();
  });
}

void Faults::OnMoment(Moment moment, Process& process) {
  const auto ambush = std::ranges::find(ambushes_, moment, &Ambush::moment);
  if (ambush == ambushes_.end()) return;
  world_.After(random_.Between(0ms, world_.longest_latency), nullptr,
               [this, fault = ambush->fault, &process] { Strike(fault, &process); });
  ambushes_.erase(ambush);
}

void Faults::Strike(Fault fault, Process* victim) {
  if (world_.now() >= until_) return;
  victim_ = victim;
  (this->*fault)();
}

void Faults::ChangeWeather() {
  const auto chance = [&](int most) { return random_.Percent(50) ? random_.Between(1, most) : 0; };
  world_.weather = {chance(15), chance(20), chance(40), chance(15)};
  world_.Trace("FAULT: the weather changes");
}

void Faults::CrashRank() {
  if (Trainer* trainer = PickTrainer()) trainer->Kill(/*silently=*/random_.Percent(30));
}

void Faults::CrashReplica() {
  const Job::Replica* replica = ReplicaOf(PickTrainer());
  if (replica == nullptr) return;
  const bool silently = random_.Percent(30);
  for (Trainer* trainer : replica->ranks) trainer->Kill(silently);
}

void Faults::CrashJob() {
  for (Trainer& trainer : PickJob().job().trainers()) trainer.Kill();
}

void Faults::ReplaceReplica() {
  Supervisor& supervisor = PickJob();
  auto& replicas = supervisor.job().replicas();
  if (replicas.empty()) return;
  supervisor.Replace(std::next(replicas.begin(), random_.Below(replicas.size()))->second);
}

void Faults::FreezeRank() {
  Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  world_.Trace("FAULT: ", trainer->name(), " freezes");
  world_.Freeze(*trainer, PickLength());
}

void Faults::FreezeReplica() {
  const Job::Replica* replica = ReplicaOf(PickTrainer());
  if (replica == nullptr) return;
  world_.Trace("FAULT: ", replica->name, " freezes");
  const Duration length = PickLength();
  for (Trainer* trainer : replica->ranks) world_.Freeze(*trainer, length);
}

void Faults::BreakStream() {
  Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  world_.Trace("FAULT: the stream of ", trainer->name(), " breaks");
  trainer->BreakStream(/*rank_gone=*/random_.Percent(50));
}

void Faults::Misbehave() {
  static constexpr std::array kCounts = {&Quirks::vetoes, &Quirks::broken_links,
                                         &Quirks::broken_updates, &Quirks::skipped_collectives,
                                         &Quirks::other_shapes};
  Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  world_.Trace("FAULT: ", trainer->name(), " will misbehave");
  trainer->quirks().*random_.Pick(kCounts) = random_.Percent(70) ? 1 : random_.Between(2, 5);
}

void Faults::Hang() {
  Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  Quirks& quirks = trainer->quirks();
  quirks.hang = 2 * PickLength();
  quirks.hang_between_steps = random_.Percent(40);
  quirks.extends_deadline = random_.Percent(20);
}

// A step of seven batches still takes less than straggler_timeout.
void Faults::SlowDown() {
  const Duration usual = random_.Between(20ms, 80ms);
  const Trainer* slow = PickTrainer();
  for (Trainer& trainer : PickJob().job().trainers()) {
    trainer.quirks().batch_time = [time = usual * (&trainer == slow ? 4 : 1)] { return time; };
  }
}

void Faults::Drain() {
  Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  world_.Trace("FAULT: ", trainer->name(), " asks for a drain");
  trainer->RequestDrain();
}

void Faults::DrainByOperator() {
  const Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  LighthouseHost* host = cluster_.lighthouses()[PickSeat()];
  world_.Trace("FAULT: an operator asks ", host->name(), " to drain ", trainer->replica());
  world_.After(0ms, host, [host, trainer] { host->Drain(trainer->replica()); });
}

void Faults::Cordon() {
  const Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  const std::string node = cluster_.sidecars().empty()
                               ? absl::StrCat(trainer->replica(), "-", trainer->lane())
                               : random_.Pick(cluster_.sidecars())->name();
  LighthouseHost* host = cluster_.lighthouses()[PickSeat()];
  world_.Trace("FAULT: an operator asks ", host->name(), " to cordon ", node);
  world_.After(0ms, host, [host, node] { host->SetCordon(node, true); });
  if (!std::exchange(has_cordoned_, true)) world_.At(until_, nullptr, [this] { LiftCordons(); });
}

// It goes on for ever, since a lighthouse may take over from a record that still has them.
void Faults::LiftCordons() {
  for (LighthouseHost* host : cluster_.lighthouses()) {
    world_.After(0ms, host, [host] {
      for (const std::string& node : host->core().cordoned_nodes()) host->SetCordon(node, false);
    });
  }
  world_.After(1s, nullptr, [this] { LiftCordons(); });
}

void Faults::FlipBit() {
  Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  world_.Trace("FAULT: a bit flips in ", trainer->name());
  trainer->FlipBit(/*frozen=*/random_.Percent(30));
}

void Faults::AskForAudit() {
  for (Trainer& trainer : PickJob().job().trainers()) {
    if (random_.Percent(50)) trainer.quirks().audit_requests = random_.Between(1, 8);
  }
}

void Faults::CrashLighthouse() {
  const size_t seat = PickSeat();
  cluster_.lighthouses()[seat]->Kill(/*silently=*/random_.Percent(20));
  RestartLighthouse(seat);
  // Ranks that fail along with their lighthouse leave its successor in doubt.
  const Machines failing = PickTrainerMachines(30);
  if (random_.Percent(30)) Cut(failing, ~Machines{0}, PickLength(), 0);
}

// A rank refuses the step, and the lighthouse fails before it hears of that.
void Faults::LoseRefusal() {
  Trainer* trainer = PickTrainer();
  if (trainer == nullptr) return;
  (random_.Percent(50) ? trainer->quirks().vetoes : trainer->quirks().broken_links) = 1;
  Machines lighthouses = 0;
  for (const LighthouseHost* host : cluster_.lighthouses()) lighthouses |= host->machine();
  Cut(trainer->machine(), lighthouses, 2s + PickLength(), 0);
  CrashLighthouse();
}

// Ranks hear of a commit but have yet to act on it, so the next lighthouse decides the step again.
// It may have a reason to change the quorum that its predecessor did not have.
void Faults::DozeThroughFailover() {
  for (Trainer& trainer : PickJob().job().trainers()) {
    trainer.quirks().doze = random_.Between(0ms, 2s);
  }
  ambushes_.push_back({Moment::kCommit, &Faults::CrashLighthouse});
  if (random_.Percent(70)) ambushes_.push_back({Moment::kTakeover, &Faults::Drain});
}

// A lighthouse fails when it has just announced what the store has only as prepared, and what it
// expected of the members may no longer be true.
void Faults::FailAfterPreparedEnding() {
  ambushes_.push_back({Moment::kPreparedEnding, &Faults::CrashLighthouse});
  for (Trainer& trainer : PickJob().job().trainers()) {
    if (random_.Percent(15)) trainer.quirks().broken_updates = 1;
  }
  if (random_.Percent(50)) CrashReplica();
}

void Faults::ResignLighthouse() {
  const size_t seat = PickSeat();
  cluster_.lighthouses()[seat]->Resign();
  RestartLighthouse(seat);
}

void Faults::FreezeLighthouse() {
  LighthouseHost& host = *cluster_.lighthouses()[PickSeat()];
  world_.Trace("FAULT: ", host.name(), " freezes");
  world_.Freeze(host, PickLength());
}

// Cuts the leader off from the store. It goes on serving its ranks, and does not learn that it has
// been replaced.
void Faults::CutOffLighthouse() {
  const Machines leader = cluster_.lighthouses()[PickSeat()]->machine();
  Cut(leader, cluster_.store().machine(), 1s + PickLength(), 30);
}

// Cuts the leader off from the store, and makes some of its ranks look for its successor.
void Faults::SplitLighthouses() {
  const Machines leader = cluster_.lighthouses()[PickSeat()]->machine();
  Cut(leader, cluster_.store().machine(), 3s + PickLength(), 0);
  world_.After(random_.Between(0s, 3s), nullptr, [this, leader] {
    const Machines movers = PickTrainerMachines(50);
    for (Supervisor& supervisor : supervisors_) {
      for (Trainer& trainer : supervisor.job().trainers()) {
        if ((trainer.machine() & movers) != 0) trainer.BreakStream(/*rank_gone=*/false);
      }
    }
    if (random_.Percent(50)) Cut(leader, movers, PickLength(), 50);
  });
}

void Faults::Partition() {
  Machines side = PickTrainerMachines(35);
  for (const LighthouseHost* host : cluster_.lighthouses()) {
    if (random_.Percent(30)) side |= host->machine();
  }
  // Sometimes only the data plane is cut.
  const Machines rest = random_.Percent(25) ? PickTrainerMachines(100) : ~Machines{0};
  Cut(side, rest & ~side, PickLength(), 40);
}

// A firewall, or a link that loses only large packets. It may outlast straggler_timeout by far.
void Faults::CutData() {
  const Machines side = PickTrainerMachines(35);
  const Duration length =
      std::min(PickLength() * random_.Between(1, 4), until_ + 5s - world_.now());
  Cut(side, ~side, length, 50, random_.Percent(50) ? Traffic::kSmallData : Traffic::kLargeData);
}

void Faults::CrashSidecar() {
  const size_t node = random_.Below(cluster_.sidecars().size());
  SidecarHost* old = cluster_.sidecars()[node];
  old->Kill();
  world_.After(PickLength(), nullptr, [this, node, old] {
    if (cluster_.sidecars()[node] == old) cluster_.StartSidecar(node);
  });
}

void Faults::FreezeSidecar() {
  SidecarHost& host = *random_.Pick(cluster_.sidecars());
  world_.Trace("FAULT: ", host.name(), " freezes");
  world_.Freeze(host, PickLength());
}

void Faults::BreakSidecarStream() {
  SidecarHost& host = *random_.Pick(cluster_.sidecars());
  world_.Trace("FAULT: the stream of ", host.name(), " breaks");
  host.BreakStream();
}

void Faults::StoreOutage() { Cut(cluster_.store().machine(), ~Machines{0}, PickLength(), 30); }

void Faults::WipeStore() {
  world_.Trace("FAULT: the store is wiped");
  cluster_.store().Wipe();
  if (random_.Percent(50)) CrashLighthouse();
}

Supervisor& Faults::PickJob() { return random_.Pick(supervisors_); }

Trainer* Faults::PickTrainer() {
  if (auto* trainer = dynamic_cast<Trainer*>(victim_); trainer != nullptr && trainer->alive()) {
    return trainer;
  }
  std::vector<Trainer*> alive;
  for (Trainer& trainer : PickJob().job().trainers()) {
    if (trainer.alive()) alive.push_back(&trainer);
  }
  return alive.empty() ? nullptr : random_.Pick(alive);
}

Job::Replica* Faults::ReplicaOf(const Trainer* trainer) {
  for (Supervisor& supervisor : supervisors_) {
    for (auto& [name, replica] : supervisor.job().replicas()) {
      if (std::ranges::count(replica.ranks, trainer) > 0) return &replica;
    }
  }
  return nullptr;
}

// Picks a lighthouse's seat, mostly the leader's.
size_t Faults::PickSeat() {
  const std::vector<LighthouseHost*>& hosts = cluster_.lighthouses();
  auto host = std::ranges::find(hosts, victim_);
  if (host == hosts.end()) {
    host = std::ranges::find_if(hosts, [](auto* h) { return h->alive() && h->core().leading(); });
  }
  return host != hosts.end() && random_.Percent(90) ? host - hosts.begin()
                                                    : random_.Below(hosts.size());
}

// Picks the length of a fault, which may be shorter or longer than heartbeat_timeout and the lease.
Duration Faults::PickLength() { return random_.Between(10ms, random_.Percent(70) ? 5s : 1s); }

// Picks about this share of the trainers' machines, either by whole replicas or by single ranks.
Machines Faults::PickTrainerMachines(int percent) {
  const bool whole = random_.Percent(60);
  Machines machines = 0;
  for (Supervisor& supervisor : supervisors_) {
    for (const auto& [name, replica] : supervisor.job().replicas()) {
      const bool chosen = random_.Percent(percent);
      for (const Placement& placement : replica.placements) {
        if (whole ? chosen : random_.Percent(percent)) machines |= placement.machine;
      }
    }
  }
  return machines;
}

void Faults::RestartLighthouse(size_t seat) {
  const Duration delay = random_.Between(1ms, random_.Percent(30) ? 3s : 300ms);
  world_.After(delay, nullptr, [this, seat, old = cluster_.lighthouses()[seat]] {
    if (cluster_.lighthouses()[seat] == old) cluster_.StartLighthouse(seat);
  });
}

void Faults::Cut(Machines a, Machines b, Duration length, int one_way_percent, Traffic traffic) {
  const bool one_way = random_.Percent(one_way_percent);
  if (random_.Percent(50)) std::swap(a, b);
  world_.Trace("FAULT: machines ", absl::Hex(a), one_way ? " cannot reach " : " are cut off from ",
               absl::Hex(b), " for ", length / 1ms, " ms, from traffic ",
               static_cast<int>(traffic));
  world_.Cut(a, b, length, traffic);
  if (!one_way) world_.Cut(b, a, length, traffic);
}

}  // namespace lightship::sim
