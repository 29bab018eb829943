#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace lightship::launcher {

using Environment = std::map<std::string, std::string>;

// The variables of this process.
Environment CurrentEnvironment();

// A variable's value without surrounding white space. Empty if it is not set.
std::string ValueOf(const Environment& environment, const std::string& name);

// The GPUs that a process with these variables may use, as CUDA_VISIBLE_DEVICES names them.
// `devices` is the folder with the driver's device files.
std::vector<std::string> VisibleGpus(const Environment& environment,
                                     const std::string& devices = "/dev");

// One replica's share of a machine's GPUs, with at least one for each of its ranks. If there are
// too few, replicas share them. Empty if the replica is to see them all.
std::vector<std::string> ShareOfGpus(const std::vector<std::string>& gpus, int replica,
                                     int replicas, int ranks_per_replica);

// Where one rank belongs.
struct Placement {
  std::string lighthouse;
  std::string job = "default";
  std::string run_id;
  std::string replica;
  int rank = 0;
  int ranks_per_replica = 1;
  // Which of the replica's nodes this is.
  int node = 0;
  int nodes = 1;
  int index_on_node = 0;       // Among the ranks of all the replicas here.
  bool on_one_machine = true;  // The whole job is.
  // For the replica's own torch.distributed rendezvous, and the interface that reaches it.
  std::string master_host = "127.0.0.1";
  uint16_t master_port = 0;
  std::string interface;
  std::vector<std::string> gpus = {};  // From ShareOfGpus.
  std::string agent;                   // See protocol::AgentReport.
};

// The user's variables, with those added that tell a rank where it belongs.
Environment RankEnvironment(Environment inherited, const Placement& placement);

}  // namespace lightship::launcher
