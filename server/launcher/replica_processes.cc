#include "server/launcher/replica_processes.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"

namespace lightship::launcher {

ReplicaProcesses::ReplicaProcesses(const RunOptions& options, std::string lighthouse,
                                   Display& display)
    : options_(options),
      lighthouse_(std::move(lighthouse)),
      run_id_(absl::StrCat(absl::Hex(base::RandomId(), absl::kZeroPad16))),
      environment_(CurrentEnvironment()),
      gpus_(VisibleGpus(environment_)),
      display_(display),
      replicas_(options.replicas) {}

absl::Status ReplicaProcesses::Start(int replica) {
  ASSIGN_OR_RETURN(const uint16_t port, FreshPort());
  replicas_[replica] = {.master_port = port};
  const int ranks = options_.ranks_per_replica;
  const std::vector<std::string> gpus = ShareOfGpus(gpus_, replica, options_.replicas, ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const Placement placement = {.lighthouse = lighthouse_,
                                 .run_id = run_id_,
                                 .replica = ReplicaName(replica),
                                 .rank = rank,
                                 .ranks_per_replica = ranks,
                                 .master_port = port,
                                 .gpus = gpus};
    auto process = RankProcess::Start(options_.command, RankEnvironment(environment_, placement));
    RETURN_IF_ERROR(
        base::Annotate(process.status(), "cannot run " + base::Quoted(options_.command.front())));
    replicas_[replica].ranks.push_back({RankName(replica, rank, ranks), *std::move(process)});
  }
  return absl::OkStatus();
}

void ReplicaProcesses::Signal(int replica, int signal) {
  for (Rank& rank : replicas_[replica].ranks) rank.process.Signal(signal);
}

std::optional<ReplicaProcesses::RankExit> ReplicaProcesses::NextExit() {
  while (const std::optional<Reaper::ChildExit> child = reaper_.Next()) {
    for (int replica = 0; replica < options_.replicas; ++replica) {
      std::vector<Rank>& ranks = replicas_[replica].ranks;
      const auto rank = std::ranges::find_if(
          ranks, [&](const Rank& r) { return !r.exited && r.process.pid() == child->pid; });
      if (rank == ranks.end()) continue;
      rank->exited = true;
      return RankExit{replica, static_cast<int>(rank - ranks.begin()), child->exit};
    }
  }
  return std::nullopt;
}

bool ReplicaProcesses::Gone(int replica) {
  std::vector<Rank>& ranks = replicas_[replica].ranks;
  bool gone = true;
  // Asks every rank, so that each learns early that its group has ended.
  for (Rank& rank : ranks) gone &= rank.exited && rank.process.Gone();
  if (!gone) return false;
  for (Rank& rank : ranks) Show(rank, rank.process.ReadLastLines());
  ranks.clear();
  return true;
}

void ReplicaProcesses::AddInterests(std::vector<pollfd>& interests) const {
  for (const Replica& replica : replicas_) {
    for (const Rank& rank : replica.ranks) {
      interests.push_back({.fd = rank.process.output_fd(), .events = POLLIN});
    }
  }
}

void ReplicaProcesses::ForwardOutput() {
  for (Replica& replica : replicas_) {
    for (Rank& rank : replica.ranks) Show(rank, rank.process.ReadLines());
  }
}

// Finds a port that is free and is not assigned to any replica, since a replica may not have bound
// its port yet.
absl::StatusOr<uint16_t> ReplicaProcesses::FreshPort() const {
  std::vector<net::Descriptor> tried;  // Kept open, so that no port comes up twice.
  while (true) {
    const int fd = tried.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    if (fd < 0 || bind(fd, generic, size) != 0 || getsockname(fd, generic, &size) != 0) {
      return absl::ErrnoToStatus(errno, "cannot find a free port for MASTER_PORT");
    }
    const uint16_t port = ntohs(address.sin_port);
    if (std::ranges::count(replicas_, port, &Replica::master_port) == 0) return port;
  }
}

void ReplicaProcesses::Show(const Rank& rank, const std::vector<std::string>& lines) {
  for (const std::string& line : lines) display_.Output(rank.name, line);
}

}  // namespace lightship::launcher
