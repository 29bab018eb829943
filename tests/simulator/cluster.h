#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "tests/simulator/job.h"
#include "tests/simulator/lighthouse_host.h"
#include "tests/simulator/sidecar_host.h"

namespace lightship::sim {

// A store, lighthouses, sidecars and jobs, watched by the checkers. By itself it has no faults, and
// restarts nothing.
class Cluster {
 public:
  explicit Cluster(uint64_t seed);

  // Seats are numbered from 0 in the order of their first use. The seat's last process, if it is
  // still alive, is killed.
  LighthouseHost& StartLighthouse(size_t seat = 0);
  // The same for a node's sidecar. Once there are nodes, new ranks run on them and use their
  // sidecars. Until then each rank has a machine of its own.
  SidecarHost& StartSidecar(size_t node);
  Job& AddJob(JobSpec spec);

  World& world() { return world_; }
  Network& network() { return network_; }
  Store& store() { return store_; }
  // The latest process in each seat and on each node, alive or not.
  const std::vector<LighthouseHost*>& lighthouses() const { return seats_; }
  const std::vector<SidecarHost*>& sidecars() const { return nodes_; }
  std::deque<Job>& jobs() { return jobs_; }

  // For the lighthouses that are started next.
  protocol::LighthouseConfig config;
  std::function<void(const protocol::Event&)> on_event;
  // For the ranks and sidecars that are placed next: how many seats they know the addresses of,
  // whether each starts its list at a random seat, and whether a rank may go round its sidecar.
  size_t known_seats = 2;
  bool rotate_addresses = false;
  bool bypass_sidecars = false;

 private:
  std::vector<std::string> LighthouseAddresses();
  Placement Place();

  World world_;
  Checker checker_{world_};
  Network network_{world_};
  Store store_{world_, checker_};
  DataPlane data_{world_};
  std::deque<LighthouseHost> hosts_;
  std::vector<LighthouseHost*> seats_;
  std::deque<SidecarHost> sidecars_;
  std::vector<SidecarHost*> nodes_;
  std::deque<Job> jobs_;
};

}  // namespace lightship::sim
