#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/protocol/common/agent_report.h"
#include "server/launcher/display.h"
#include "server/launcher/environment.h"
#include "server/launcher/exit.h"
#include "server/launcher/options.h"
#include "server/launcher/rank_process.h"
#include "server/launcher/reaper.h"
#include "server/launcher/replica_life.h"

namespace lightship::launcher {

// Owns the processes that all the replicas have on this machine, and kills any that are left when
// it is destroyed. Their output goes to the display.
class ReplicaProcesses {
 public:
  // Each replica has `ranks` processes here.
  static absl::StatusOr<std::unique_ptr<ReplicaProcesses>> Create(const RunOptions& options,
                                                                  int ranks, Display& display);

  // A free port for the replica's MASTER_PORT, which is held until its next start.
  absl::StatusOr<uint16_t> ReservePort(int index);

  // Adds to `placement` what differs between the ranks, and a port if it has none. On failure, the
  // ranks that did start are left running.
  absl::Status Start(int index, Placement placement);
  // Sends the signal of kTerminate or kKill.
  void End(int replica, Action::Kind how);

  // Gives a supervisor what the ranks have said, and then their exits. So it has heard all that a
  // rank said before it hears of its end.
  template <typename Supervisor>
  void ReportTo(Supervisor& supervisor) {
    std::vector<RankExit> exits;
    while (const std::optional<RankExit> ended = NextExit()) exits.push_back(*ended);
    for (const auto& [replica, report] : TakeReports()) {
      supervisor.OnReport(replica, report, Clock::now());
    }
    for (const auto& [replica, rank, exit] : exits) {
      supervisor.OnExit(replica, rank, exit, Clock::now());
    }
  }

  // Whether nothing of the replica is left. If so, all its output has been shown.
  bool Gone(int replica);

  // Adds the descriptors on which reports may come, and with `output` those of the ranks' output.
  void AddInterests(std::vector<pollfd>& interests, bool output) const;
  void ForwardOutput();

 private:
  struct RankExit {
    int replica = 0;
    int rank = 0;
    Exit exit;
  };

  struct Rank {
    std::string name;
    RankProcess process;
    bool exited = false;
  };

  struct Replica {
    std::vector<Rank> ranks;
    std::string key;  // Of the reports from its latest start.
    uint16_t master_port = 0;
    net::Descriptor port_holder;
  };

  ReplicaProcesses(const RunOptions& options, int ranks, Display& display);

  std::optional<RankExit> NextExit();
  std::vector<std::pair<int, protocol::AgentReport>> TakeReports();
  void Show(const Rank& rank, const std::vector<std::string>& lines);

  const std::vector<std::string> command_;
  const int ranks_;
  const Environment environment_;
  const std::vector<std::string> gpus_;
  const std::string socket_name_;
  net::Descriptor socket_;
  Display& display_;
  Reaper reaper_;
  std::vector<Replica> replicas_;
};

}  // namespace lightship::launcher
