#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "tests/simulator/cluster.h"
#include "tests/simulator/supervisor.h"

namespace lightship::sim {

// Strikes a cluster until a given time. Each run draws only some kinds of fault, because one kind
// often hides the effects of another. Some strikes wait for the moment at which they hurt most.
class Faults {
 public:
  Faults(Cluster& cluster, std::deque<Supervisor>& supervisors, Time until);

 private:
  using Fault = void (Faults::*)();

  // A fault that waits for its moment.
  struct Ambush {
    Moment moment;
    Fault fault;
  };

  void Plan();
  void OnMoment(Moment moment, Process& process);
  void Strike(Fault fault, Process* victim);
  void ChangeWeather();

  void CrashRank();
  void CrashReplica();
  void CrashJob();
  void ReplaceReplica();
  void FreezeRank();
  void FreezeReplica();
  void BreakStream();
  void Misbehave();
  void Hang();
  void SlowDown();
  void Drain();
  void DrainByOperator();
  void Cordon();
  void LiftCordons();
  void FlipBit();
  void AskForAudit();

  void CrashLighthouse();
  void LoseRefusal();
  void DozeThroughFailover();
  void FailAfterPreparedEnding();
  void ResignLighthouse();
  void FreezeLighthouse();
  void CutOffLighthouse();
  void SplitLighthouses();
  void Partition();
  void CutData();
  void CrashSidecar();
  void FreezeSidecar();
  void BreakSidecarStream();
  void StoreOutage();
  void WipeStore();

  Supervisor& PickJob();
  // Picks a live trainer, or returns null if it finds none.
  Trainer* PickTrainer();
  Job::Replica* ReplicaOf(const Trainer* trainer);
  size_t PickSeat();
  Duration PickLength();
  Machines PickTrainerMachines(int percent);
  void RestartLighthouse(size_t seat);
  void Cut(Machines a, Machines b, Duration length, int one_way_percent,
           Traffic traffic = Traffic::kControl);

  Cluster& cluster_;
  World& world_;
  Random& random_;
  std::deque<Supervisor>& supervisors_;
  Time until_;
  Duration longest_gap_;
  std::vector<Fault> kinds_;
  std::vector<Ambush> ambushes_;
  bool has_cordoned_ = false;
  Process* victim_ = nullptr;  // The process whose action set off the present strike, if any.
};

}  // namespace lightship::sim
