#pragma once

#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "tests/chaos/network.h"
#include "tests/support/child_process.h"
#include "tests/support/job.h"

namespace lightship::test {

// A process that can be started again. What it says is printed as it comes, unless it is `quiet`.
class Service {
 public:
  Service(std::string name, Names command, std::string ready_line, bool quiet = false);

  // Starts a new process. The old one must have been signalled to end, and this returns its exit
  // code.
  int Restart();
  void AwaitReady() { process_->AwaitLine(ready_line_); }
  ChildProcess& process() { return *process_; }

 private:
  ChildProcess::Spec spec_;
  std::string ready_line_;
  std::unique_ptr<ChildProcess> process_;
};

// Six hosts: "store" has etcd, "lh1" and "lh2" a lighthouse each, and "n1" to "n3" a sidecar each.
// A service has the name of its host. At the start, lh1 leads.
class Cluster {
 public:
  static inline const Names kLighthouses = {"lh1", "lh2"};
  static inline const Names kNodes = {"n1", "n2", "n3"};
  // The sidecar's address, which is the same on every node.
  static constexpr const char* kSidecar = "127.0.0.1:29511";

  // If false, the test has been skipped or failed.
  static bool Possible();

  Cluster();

  Network& network() { return network_; }
  Service& service(const std::string& host) { return services_.at(host); }

  // The lighthouses' addresses, with commas between them.
  std::string lighthouses() const;

  // Puts the job's replicas "a", "b" and so on on successive nodes. Further ranks of "a" share its
  // node, and those of the others are spread over the next ones.
  void Place(Job& job) const;

  // Throws if a service has ended.
  void AwaitServices();

 private:
  void Add(const std::string& host, Names command, const std::string& ready_line);

  Network network_;
  std::map<std::string, Service> services_;
};

class ClusterTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (Cluster::Possible()) cluster_.emplace();
  }

  std::optional<Cluster> cluster_;
};

}  // namespace lightship::test
