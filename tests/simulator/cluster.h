#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "tests/simulator/job.h"
#include "tests/simulator/lighthouse_host.h"

namespace lightship::sim {

// A store, lighthouses and jobs, under the checkers' eyes. By itself it has no faults, and restarts
// nothing.
class Cluster {
 public:
  explicit Cluster(uint64_t seed);

  // Seats are numbered from 0 in the order of their first use. The seat's last process, if it is
  // still alive, is killed.
  LighthouseHost& StartLighthouse(size_t seat = 0);
  Job& AddJob(JobSpec spec);

  World& world() { return world_; }
  Network& network() { return network_; }
  Store& store() { return store_; }
  // The latest process in each seat, alive or not.
  const std::vector<LighthouseHost*>& lighthouses() const { return seats_; }
  std::deque<Job>& jobs() { return jobs_; }

  // For the lighthouses that are started next.
  protocol::LighthouseConfig config;
  std::function<void(const protocol::Event&)> on_event;

 private:
  World world_;
  Checker checker_{world_};
  Network network_{world_};
  Store store_{world_, checker_};
  DataPlane data_{world_};
  std::deque<LighthouseHost> hosts_;
  std::vector<LighthouseHost*> seats_;
  std::deque<Job> jobs_;
};

}  // namespace lightship::sim
