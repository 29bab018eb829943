#pragma once

#include <poll.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/launcher/display.h"
#include "server/launcher/environment.h"
#include "server/launcher/exit.h"
#include "server/launcher/options.h"
#include "server/launcher/rank_process.h"
#include "server/launcher/reaper.h"

namespace lightship::launcher {

// Owns the processes of all the replicas, and kills any that are left when it is destroyed. Their
// output goes to the display.
class ReplicaProcesses {
 public:
  struct RankExit {
    int replica = 0;
    int rank = 0;
    Exit exit;
  };

  ReplicaProcesses(const RunOptions& options, std::string lighthouse, Display& display);

  // On failure, the ranks that did start are left running.
  absl::Status Start(int replica);
  void Signal(int replica, int signal);

  // A rank that has ended, if there is one.
  std::optional<RankExit> NextExit();
  // Whether nothing of the replica is left. If so, all its output has been shown.
  bool Gone(int replica);

  // Adds the descriptors on which output may come.
  void AddInterests(std::vector<pollfd>& interests) const;
  void ForwardOutput();

 private:
  struct Rank {
    std::string name;
    RankProcess process;
    bool exited = false;
  };

  struct Replica {
    std::vector<Rank> ranks;
    uint16_t master_port = 0;
  };

  absl::StatusOr<uint16_t> FreshPort() const;
  void Show(const Rank& rank, const std::vector<std::string>& lines);

  RunOptions options_;
  std::string lighthouse_;
  std::string run_id_;
  Environment environment_;
  std::vector<std::string> gpus_;
  Display& display_;
  Reaper reaper_;
  std::vector<Replica> replicas_;
};

}  // namespace lightship::launcher
