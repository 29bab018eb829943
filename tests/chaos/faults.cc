#include "tests/chaos/faults.h"

#include <csignal>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/support/full_length.h"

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
    kinds_.emplace_back([=, this] { return Isolate(hosts, Network::kDropAll); });
  }
  const Names& all = cluster_.network().hosts();
  for (const Names& hosts : {nodes, all}) {
    kinds_.emplace_back([=, this] { return Isolate(hosts, Network::DropPercent(1 + Below(40))); });
    kinds_.emplace_back([=, this] { return Isolate(hosts, Network::kDropLarge); });
  }
  kinds_.emplace_back([this] { return LimitRate(); });
  kinds_.emplace_back([this] { return Outage(); });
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
    const milliseconds drawn(Below(3) == 0 ? Below(500) : 500 + Below(4000));
    if (fault->length == milliseconds()) fault->length = drawn;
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

Fault FaultGenerator::Isolate(const Names& hosts, const std::string& harm) {
  const std::string& host = AnyOf(hosts);
  const std::string arrow = AnyOf({" <-> ", " -> ", " <- "});
  std::vector<Network::Direction> ways;
  for (const std::string& other : cluster_.network().hosts()) {
    if (other == host) continue;
    if (arrow != " <- ") ways.emplace_back(host, other);
    if (arrow != " -> ") ways.emplace_back(other, host);
  }
  return Cutting(absl::StrCat("cut ", host, arrow, "all"), ways, harm);
}

std::optional<Fault> FaultGenerator::LimitRate() {
  const std::string& host = AnyOf(cluster_.network().hosts());
  if (!victims_.insert("rate of " + host).second) return std::nullopt;
  const size_t rate = size_t{32} << Below(6);
  return Fault{absl::StrCat("limit ", host, " to ", rate, " kbit/s"),
               [=, this] { cluster_.network().LimitRate(host, rate); },
               [=, this] { cluster_.network().LimitRate(host, 0); }};
}

Fault FaultGenerator::Outage() {
  using std::chrono::seconds;
  const Names& all = cluster_.network().hosts();
  const std::string scope = AnyOf({"nodes", "lighthouses", "hosts"});
  const Names& hosts = scope == "nodes"   ? Cluster::kNodes
                       : scope == "hosts" ? all
                                          : Cluster::kLighthouses;
  Fault fault = Cutting("cut off the " + scope, AllWays(hosts, scope == "nodes" ? hosts : all),
                        AnyOf({Network::kDropAll, Network::kRefuse}));
  fault.length = duration_cast<seconds>(Lasting(seconds(60), seconds(8)));
  return fault;
}

Fault FaultGenerator::Cutting(const std::string& what, const std::vector<Network::Direction>& ways,
                              const std::string& harm) {
  return {absl::StrCat(what, " (", harm, ")"), [=, this] { cluster_.network().Cut(ways, harm); },
          [=, this] { cluster_.network().Mend(ways, harm); }};
}

}  // namespace lightship::test
