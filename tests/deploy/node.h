#pragma once

#include <list>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tests/support/api_server.h"

namespace lightship::test {

using Json = nlohmann::json;

// A container of a workload's template, made ready to run as a process on loopback.
struct Pod {
  // The loopback address that stands for one of the container's ports.
  std::string address(int port) const { return ports.at(port).address(); }

  // Starts the process, and waits for its readiness probe to pass.
  void Start();
  bool Passes(const char* probe) const;

  Json manifest;
  TempDir root;  // Holds its volumes.
  std::map<int, ReservedPort> ports;
  ChildProcess::Spec spec;
  std::unique_ptr<ChildProcess> process;
};

// Does for processes what the controllers, a kubelet and kube-proxy do for containers, going by the
// objects in the API server. A Service's address becomes a list of those of its pods so far.
class Node {
 public:
  explicit Node(ApiServer& server) : server_(server) {}

  // The pod that a controller would make for `workload`, such as "job/x". `index` counts all the
  // workload's pods, through the child Jobs of a JobSet or the groups of a LeaderWorkerSet.
  Json PodOf(const std::string& space, const std::string& workload, int index = 0) const;

  // Makes that pod ready to start, with its variables, volumes and addresses filled in. It lives as
  // long as the node.
  Pod& Prepare(const std::string& space, const std::string& workload, int index = 0);

  // `text` with each NAME.NAMESPACE.svc:PORT replaced by the addresses of that Service's pods.
  std::string ResolveServices(std::string text) const;

 private:
  Json Get(const std::string& space, const std::string& object) const;
  std::string Endpoints(const std::string& space, const std::string& name, int port) const;
  void Mount(Pod& pod) const;

  ApiServer& server_;
  std::list<Pod> pods_;
};

}  // namespace lightship::test
