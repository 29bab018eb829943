#include "tests/chaos/faults.h"

#include <csignal>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lightship::test {
namespace {

const char* VerbFor(int signal) {
  return signal == SIGKILL ? "kill " : signal == SIGSTOP ? "freeze " : "SIGTERM to ";
}

}  // namespace

FaultGenerator::FaultGenerator(uint64_t seed, Cluster& cluster, std::vector<Job*> jobs,
                               Names replicas)
    : random_(seed), cluster_(cluster), jobs_(std::move(jobs)), replicas_(std::move(replicas)) {
  static const Names store = {"store"};
  const Names& lighthouses = Cluster::kLighthouses;
  const Names& nodes = Cluster::kNodes;
  for (const int signal : {SIGKILL, SIGSTOP, SIGTERM}) {
    kinds_.emplace_back([=, this] { return SignalService("lighthouse", lighthouses, signal); });
    kinds_.emplace_back([=, this] { return SignalService("sidecar", nodes, signal); });
    if (signal == SIGTERM) continue;
    kinds_.emplace_back([=, this] { return SignalService("etcd", store, signal); });
    // Trainers get twice the share of faults, since there are more of them than of anything else.
    kinds_.insert(kinds_.end(), 2, [=, this] { return SignalTrainer(signal); });
  }
  for (const Names& hosts : {store, lighthouses, nodes}) {
    const Names& partners = hosts == store ? lighthouses : nodes;
    kinds_.emplace_back([=, this] { return Partition(hosts, partners, /*one_way=*/true); });
    kinds_.emplace_back([=, this] { return Partition(hosts, partners, /*one_way=*/false); });
    kinds_.emplace_back([=, this] { return Isolate(hosts); });
  }
}

std::vector<Fault> FaultGenerator::NextEpisode(size_t most) {
  using std::chrono::milliseconds;
  victims_.clear();
  std::vector<Fault> faults;
  for (const size_t wanted = std::min(most, 1 + Below(3)); faults.size() < wanted;) {
    if (unused_kinds_.empty()) unused_kinds_ = kinds_;
    const auto kind = unused_kinds_.begin() + static_cast<ptrdiff_t>(Below(unused_kinds_.size()));
    std::optional<Fault> fault = (*kind)();
    if (!fault) break;  // The next episode can have it.
    unused_kinds_.erase(kind);
    fault->from = milliseconds(faults.empty() ? 0 : Below(2000));
    // Some are shorter than any timeout, and some longer than all.
    fault->until = fault->from + milliseconds(Below(3) == 0 ? Below(500) : 500 + Below(4000));
    faults.push_back(*std::move(fault));
  }
  return faults;
}

std::optional<Fault> FaultGenerator::SignalService(const std::string& kind, const Names& hosts,
                                                   int signal) {
  const std::string& host = AnyOf(hosts);
  if (!victims_.insert(host).second) return std::nullopt;
  Service& service = cluster_.service(host);
  return Fault{absl::StrCat(VerbFor(signal), kind, " on ", host),
               [&service, signal] { service.process().Signal(signal); },
               [&service, signal] {
                 if (signal == SIGSTOP) return service.process().Signal(SIGCONT);
                 const int exit = service.Restart();
                 if (exit == (signal == SIGTERM ? 0 : -signal)) return;
                 throw std::runtime_error(absl::StrCat("a service ended with ", exit));
               }};
}

std::optional<Fault> FaultGenerator::SignalTrainer(int signal) {
  Job& job = *jobs_[Below(jobs_.size())];
  const std::string& name = job.options.job.value();
  const std::string& replica = AnyOf(replicas_);
  const auto rank = static_cast<int>(Below(job.options.ranks_per_replica.value_or(1)));
  if (!victims_.insert(name + replica).second) return std::nullopt;
  if (signal == SIGKILL && !victims_.insert(name).second) return std::nullopt;
  return Fault{
      absl::StrCat(VerbFor(signal), "trainer ", replica, "/", rank, " of ", name),
      [&job, replica, rank, signal] { job.trainer(replica, rank).process().Signal(signal); },
      [&job, replica, rank, signal] {
        if (signal == SIGSTOP) return job.trainer(replica, rank).process().Signal(SIGCONT);
        job.Kill(replica);
        job.Start({replica});
      }};
}

std::optional<Fault> FaultGenerator::Partition(const Names& these, const Names& those,
                                               bool one_way) {
  std::string from = AnyOf(these);
  std::string to = from;
  while (to == from) to = AnyOf(those);
  if (!one_way) return Cutting(absl::StrCat("cut ", from, " <-> ", to), BothWays(from, to));
  if (Below(2) == 0) std::swap(from, to);
  return Cutting(absl::StrCat("cut ", from, " -> ", to), {{from, to}});
}

Fault FaultGenerator::Isolate(const Names& hosts) {
  const std::string& host = AnyOf(hosts);
  const std::string arrow = AnyOf({" <-> ", " -> ", " <- "});
  std::vector<Network::Direction> ways;
  for (const std::string& other : cluster_.network().hosts()) {
    if (other == host) continue;
    if (arrow != " <- ") ways.emplace_back(host, other);
    if (arrow != " -> ") ways.emplace_back(other, host);
  }
  return Cutting(absl::StrCat("cut ", host, arrow, "all"), ways);
}

Fault FaultGenerator::Cutting(std::string what, const std::vector<Network::Direction>& ways) {
  return {std::move(what), [this, ways] { cluster_.network().Cut(ways); },
          [this, ways] { cluster_.network().Mend(ways); }};
}

}  // namespace lightship::test
