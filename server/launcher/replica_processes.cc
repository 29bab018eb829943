#include "server/launcher/replica_processes.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/local_datagrams.h"

namespace lightship::launcher {

absl::StatusOr<std::unique_ptr<ReplicaProcesses>> ReplicaProcesses::Create(
    const RunOptions& options, int ranks, Display& display) {
  std::unique_ptr<ReplicaProcesses> processes(new ReplicaProcesses(options, ranks, display));
  ASSIGN_OR_RETURN(processes->socket_, net::BindLocalDatagrams(processes->socket_name_));
  return processes;
}

ReplicaProcesses::ReplicaProcesses(const RunOptions& options, int ranks, Display& display)
    : command_(options.command),
      ranks_(ranks),
      environment_(CurrentEnvironment()),
      gpus_(VisibleGpus(environment_)),
      socket_name_("lightship-" + RandomName()),
      display_(display),
      replicas_(options.replicas) {}

// The port must not be another replica's either, since that one may not have bound it yet.
absl::StatusOr<uint16_t> ReplicaProcesses::ReservePort(int index) {
  Replica& replica = replicas_[index];
  std::vector<net::Descriptor> tried;  // Kept open, so that no port comes up twice.
  while (!replica.port_holder.valid()) {
    const int fd = tried.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
    sockaddr_in address = {.sin_family = AF_INET};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    if (fd < 0 || bind(fd, generic, size) != 0 || getsockname(fd, generic, &size) != 0) {
      return absl::ErrnoToStatus(errno, "cannot find a free port for MASTER_PORT");
    }
    const uint16_t port = ntohs(address.sin_port);
    if (std::ranges::count(replicas_, port, &Replica::master_port) > 0) continue;
    replica.master_port = port;
    replica.port_holder = std::move(tried.back());
  }
  return replica.master_port;
}

absl::Status ReplicaProcesses::Start(int index, Placement placement) {
  ASSIGN_OR_RETURN(const uint16_t port, ReservePort(index));
  Replica& replica = replicas_[index];
  // What is left of the last start would keep its GPUs.
  if (!placement.on_one_machine && !replica.key.empty()) KillThoseThatInherited(replica.key);
  replica = {.key = RandomName(), .master_port = port};
  if (placement.master_port == 0) placement.master_port = port;
  placement.gpus = ShareOfGpus(gpus_, index, static_cast<int>(replicas_.size()), ranks_);
  placement.agent = absl::StrCat(socket_name_, "/", replica.key);
  for (int local = 0; local < ranks_; ++local) {
    placement.rank = placement.node * ranks_ + local;
    placement.index_on_node = index * ranks_ + local;
    auto process = RankProcess::Start(command_, RankEnvironment(environment_, placement));
    RETURN_IF_ERROR(
        base::Annotate(process.status(), "cannot run " + base::Quoted(command_.front())));
    replica.ranks.push_back(
        {base::Printable(RankName(placement.replica, placement.rank, placement.ranks_per_replica)),
         *std::move(process)});
  }
  return absl::OkStatus();
}

void ReplicaProcesses::End(int replica, Action::Kind how) {
  for (Rank& rank : replicas_[replica].ranks) {
    rank.process.Signal(how == Action::Kind::kKill ? SIGKILL : SIGTERM);
    rank.process.Signal(SIGCONT);  // A stopped process would not act on SIGTERM.
  }
}

std::vector<std::pair<int, protocol::AgentReport>> ReplicaProcesses::TakeReports() {
  // More than the kernel queues, so this stops only a sender that never does.
  constexpr int kMostAtOnce = 4096;
  std::vector<std::pair<int, protocol::AgentReport>> reports;
  for (int i = 0; i < kMostAtOnce; ++i) {
    const std::optional<std::string> text = net::ReceiveLocalDatagram(socket_);
    if (!text) break;
    const std::optional<protocol::AgentReport> report = protocol::AgentReport::Parse(*text);
    if (!report || report->key.empty()) continue;
    const auto sender = std::ranges::find(replicas_, report->key, &Replica::key);
    if (sender != replicas_.end()) reports.emplace_back(sender - replicas_.begin(), *report);
  }
  return reports;
}

std::optional<ReplicaProcesses::RankExit> ReplicaProcesses::NextExit() {
  while (const std::optional<Reaper::ChildExit> child = reaper_.Next()) {
    for (int replica = 0; std::cmp_less(replica, replicas_.size()); ++replica) {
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

void ReplicaProcesses::AddInterests(std::vector<pollfd>& interests, bool output) const {
  interests.push_back({.fd = socket_.get(), .events = POLLIN});
  if (!output) return;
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

void ReplicaProcesses::Show(const Rank& rank, const std::vector<std::string>& lines) {
  for (const std::string& line : lines) display_.Output(rank.name, line);
}

}  // namespace lightship::launcher
