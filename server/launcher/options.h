#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lib/base/clock.h"

namespace lightship::launcher {

// Each rank costs the launcher three descriptors, and the usual limit is 1,024.
inline constexpr int kMaxRanks = 256;

// The flags of `lightship run`.
struct RunOptions {
  // The program and its arguments.
  std::vector<std::string> command;
  int replicas = 1;
  std::optional<int> ranks_per_replica;
  // With these the launcher is one node's agent, and the lighthouse is elsewhere.
  std::optional<std::string> address;
  std::optional<int> nodes_per_replica;
  // How often any one replica may be restarted. The launcher's own kills do not count, and for an
  // agent neither do restarts before the replica's latest progress.
  std::optional<int> max_restarts;
  // From SIGTERM to SIGKILL, when the run is stopped.
  Duration stop_grace = std::chrono::seconds(5);
  // A file that also gets the lines of standard output. Empty for none.
  std::string log;
  // Where to serve the dashboard, or "off".
  std::string http = "127.0.0.1:0";

  std::optional<Duration> kill_every;
  // No kill happens once this many steps are committed.
  std::optional<int64_t> kill_until_step;
  // Seeds the choice of replicas to kill.
  uint64_t seed = 0;

  // InvalidArgument names the flag at fault.
  absl::Status Validate() const;
};

// "a" to "z", then "aa", "ab" and so on.
std::string ReplicaName(int index);

// "a" if replicas have one rank, or else "a/0".
std::string RankName(const std::string& replica, int rank, int ranks_per_replica);

// 16 random hexadecimal digits.
std::string RandomName();

}  // namespace lightship::launcher
