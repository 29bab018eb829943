#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace lightship::launcher {

using Environment = std::map<std::string, std::string>;

// The variables of this process.
Environment CurrentEnvironment();

// Where one rank belongs.
struct Placement {
  std::string lighthouse;
  std::string run_id;
  std::string replica;
  int rank = 0;
  int ranks_per_replica = 1;
  // For the replica's own torch.distributed rendezvous.
  uint16_t master_port = 0;
};

// The user's variables, with those added that tell a rank where it belongs.
Environment RankEnvironment(Environment inherited, const Placement& placement);

}  // namespace lightship::launcher
