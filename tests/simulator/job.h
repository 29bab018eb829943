#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "tests/simulator/trainer.h"

namespace lightship::sim {

// The processes and checkpoints of one job, as a cluster's scheduler would keep them.
class Job {
 public:
  struct Replica {
    std::string name;
    std::vector<Placement> placements;  // By rank.
    std::vector<Trainer*> ranks;        // The latest process of each, alive or not.
    uint64_t generation = 0;
    std::vector<Checkpoint> checkpoint;  // By rank, or empty for initial weights.
    Joining joining;
    Flaw flaw = Flaw::kNone;
    int launches = 0;  // Of single processes.
  };

  // `place` chooses where each rank of a new replica runs.
  Job(World& world, Network& network, DataPlane& data, History& history, JobSpec spec,
      std::function<Placement()> place);

  // Launches all the ranks of a replica from a checkpoint: the latest if `age` is 0, the one before
  // if it is 1, and none if there are too few. Processes that already go by the name keep running.
  Replica& Start(const std::string& name, size_t age = kNoCheckpoint);
  // Launches one rank again, from the checkpoint that its siblings had.
  void StartRank(Replica& replica, uint32_t rank);

  JobSpec& spec() { return spec_; }
  const History& history() const { return history_; }
  StepChecker& checker() { return checker_; }
  std::map<std::string, Replica>& replicas() { return replicas_; }
  // Every process there has been, oldest first.
  std::deque<Trainer>& trainers() { return trainers_; }

  std::function<void(Trainer&)> on_exit = [](Trainer&) {};

  static constexpr size_t kNoCheckpoint = SIZE_MAX;

 private:
  void Save(const Trainer& trainer);

  World& world_;
  Network& network_;
  DataPlane& data_;
  History& history_;
  JobSpec spec_;
  std::function<Placement()> place_;
  StepChecker checker_;
  std::map<std::string, Replica> replicas_;
  std::deque<Trainer> trainers_;
  std::map<std::string, Trainer*> by_address_;
  // By lineage and step, and then rank.
  std::map<std::pair<uint64_t, uint64_t>, std::map<uint32_t, Checkpoint>> unfinished_;
  std::vector<std::vector<Checkpoint>> checkpoints_;
};

}  // namespace lightship::sim
