#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lightship::cli {

// The flags of `lightship run`, as they were typed.
struct RunFlags {
  std::vector<std::string> command;
  std::optional<std::string> replicas;
  std::optional<std::string> ranks_per_replica;
  std::optional<std::string> address;
  std::optional<std::string> nodes_per_replica;
  std::optional<std::string> max_restarts;
  std::optional<std::string> stop_grace;
  std::optional<std::string> kill_every;
  std::optional<std::string> kill_until_step;
  std::optional<std::string> seed;
  std::string log;
  std::optional<std::string> http;
  std::vector<std::string> unknown;  // Other words before the --.
};

// Runs the job, or with an address this node's part of it, and returns the exit code: 0, 1 if it
// failed, 2 for a bad flag, 75 if the node was drained, or 128 plus the signal that stopped it.
// Call it before any thread has been started.
int RunJob(const RunFlags& flags);

}  // namespace lightship::cli
