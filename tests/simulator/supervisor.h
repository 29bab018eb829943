#pragma once

#include <set>
#include <string>

#include "tests/simulator/job.h"

namespace lightship::sim {

// Restarts a job's processes until it has finished, and judges whether it is making progress.
class Supervisor {
 public:
  Supervisor(World& world, Job& job, int replicas);

  Job& job() { return job_; }

  // Relaunches the replica as a whole, perhaps while its old processes linger.
  void Replace(Job::Replica& replica);

  // No more faults will come. An endless job is given an end once everybody has committed again.
  void Calm();
  // The replica need not commit again. That saves simulating the whole of its hold.
  void Excuse(const std::string& replica) { excused_.insert(replica); }

  // To be called regularly. Empty once the job is over, or else what it still waits for.
  std::string Poll();

  // The name of a replica that deserves any error.
  std::string bad_replica;

 private:
  void OnExit(Trainer& trainer);
  void Restart(Trainer& trainer);
  bool restarts() const;
  bool EverybodyCommits();

  World& world_;
  Job& job_;
  int unstarted_;
  int restarting_ = 0;
  std::set<std::string> excused_;
  Time calm_since_ = kNever;
};

}  // namespace lightship::sim
