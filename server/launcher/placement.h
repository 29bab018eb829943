#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/launcher/environment.h"
#include "server/launcher/options.h"

namespace lightship::launcher {

// What an agent's flags and its scheduler's variables say about the ranks that it is to run.
struct NodePlacement {
  std::string job;
  std::string run_id;
  std::string node;  // LIGHTSHIP_NODE, or else the host's name.
  int nodes = 1;     // In each replica.
  int ranks_per_replica = 1;
  // One for each replica that has ranks here.
  std::vector<std::string> replicas;
  // Whether a replica's other agents have the same name for it. If not, the lighthouse groups
  // agents as they come, and each group takes the name that one of them has made up.
  bool named = false;
  // This node's index in its replicas, unless the lighthouse is to choose it.
  std::optional<uint32_t> place;

  int local_ranks() const { return ranks_per_replica / nodes; }
};

// Reads the variables of Slurm, a LeaderWorkerSet or an Indexed Job, in that order. `unique` names
// the replicas if none of them does. InvalidArgument names the flag or variable at fault.
absl::StatusOr<NodePlacement> PlaceNode(const RunOptions& options, const Environment& environment,
                                        const std::string& unique);

}  // namespace lightship::launcher
