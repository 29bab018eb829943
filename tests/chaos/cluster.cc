#include "tests/chaos/cluster.h"

#include <iostream>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/support/namespaces.h"
#include "tests/support/programs.h"

namespace lightship::test {

Service::Service(std::string name, Names command, std::string ready_line, bool quiet)
    : spec_{.command = std::move(command), .label = std::move(name)},
      ready_line_(std::move(ready_line)) {
  spec_.consume = [label = spec_.label, quiet](const std::string& line) {
    if (!quiet) std::cout << absl::StrCat("  ", label, ": ", line, "\n") << std::flush;
    return false;
  };
  process_ = std::make_unique<ChildProcess>(spec_);
}

int Service::Restart() {
  const int exit = process_->Wait();
  process_ = std::make_unique<ChildProcess>(spec_);
  return exit;
}

bool Cluster::Possible() {
  return NeedPrograms({"etcd", "ip", "nft", "nsenter", "tc"}) && EnterNamespaces();
}

Cluster::Cluster() : network_({"store", "lh1", "lh2", "n1", "n2", "n3"}) {
  const std::string etcd = network_.ip("store") + ":2379";
  Add("store",
      {FindProgram("etcd"), "--data-dir=/run/etcd", "--listen-client-urls=http://" + etcd,
       "--advertise-client-urls=http://" + etcd, "--heartbeat-interval=20",
       "--election-timeout=100"},
      "ready to serve client requests");
  for (const std::string& host : kLighthouses) {
    Add(host,
        {LIGHTSHIP_BINARY, "lighthouse", "--insecure", "--listen", network_.ip(host), "--store",
         "etcd:" + etcd},
        "listening on");
    service(host).process().AwaitLine(host == "lh1" ? "leading" : "standing by");
  }
  for (const std::string& host : kNodes) {
    Add(host, {LIGHTSHIP_BINARY, "sidecar", "--node", host, "--lighthouse", lighthouses()},
        "listening on");
  }
}

void Cluster::Add(const std::string& host, Names command, const std::string& ready_line) {
  services_.try_emplace(host, host, network_.On(host, std::move(command)), ready_line,
                        /*quiet=*/host == "store");
  service(host).AwaitReady();
}

std::string Cluster::lighthouses() const { return network_.ip("lh1") + "," + network_.ip("lh2"); }

void Cluster::Place(Job& job) const {
  job.launcher = [this](const std::string& replica, int rank) {
    const int first = replica.at(0) - 'a';
    return network_.On(kNodes[(first + (first == 0 ? 0 : rank)) % kNodes.size()]);
  };
}

void Cluster::AwaitServices() {
  for (auto& [host, service] : services_) {
    service.AwaitReady();
    if (!service.process().running()) throw std::runtime_error("the service on " + host + " ended");
  }
}

}  // namespace lightship::test
