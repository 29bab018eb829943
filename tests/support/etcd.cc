#include "tests/support/etcd.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/store/store.h"
#include "tests/support/wait.h"

namespace lightship::test {

Etcd::Etcd(size_t nodes, const SelfSigned* tls) : tls_(tls) {
  while (nodes_.size() < nodes) nodes_.push_back(std::make_unique<Node>());
  Wipe();
}

std::string Etcd::uri() const {
  std::vector<std::string> addresses;
  for (const auto& node : nodes_) addresses.push_back(node->client.address());
  std::string uri = "etcd:" + absl::StrJoin(addresses, ",");
  if (tls_ == nullptr) return uri;
  return absl::StrCat(uri, "?ca=", tls_->cert(), "&cert=", tls_->cert(), "&key=", tls_->key());
}

void Etcd::Wipe() {
  for (const auto& node : nodes_) node->process.reset();
  for (const auto& node : nodes_) {
    node->data = std::make_unique<TempDir>();
    node->process = std::make_unique<ChildProcess>(ChildProcess::Spec{.command = Command(*node)});
  }
  for (const auto& node : nodes_) node->process->AwaitLine("ready to serve client requests");
  const auto store = Require(server::OpenStore(uri()));
  Await("etcd to serve", [&] { return store->Read("any").ok(); });
}

std::vector<std::string> Etcd::Command(const Node& node) const {
  std::vector<std::string> cluster;
  for (const auto& each : nodes_) {
    cluster.push_back(absl::StrCat(each->peer.port(), "=http://", each->peer.address()));
  }
  const std::string client = (tls_ != nullptr ? "https://" : "http://") + node.client.address();
  std::vector<std::string> command = {FindProgram("etcd"),
                                      absl::StrCat("--name=", node.peer.port()),
                                      "--data-dir=" + node.data->path(),
                                      "--listen-client-urls=" + client,
                                      "--advertise-client-urls=" + client,
                                      "--listen-peer-urls=http://" + node.peer.address(),
                                      "--initial-advertise-peer-urls=http://" + node.peer.address(),
                                      "--initial-cluster=" + absl::StrJoin(cluster, ",")};
  // A lone node waits out an election timeout before it serves.
  if (nodes_.size() == 1)
    command.insert(command.end(), {"--heartbeat-interval=20", "--election-timeout=100"});
  if (tls_ != nullptr) {
    command.insert(command.end(), {"--cert-file=" + tls_->cert(), "--key-file=" + tls_->key(),
                                   "--trusted-ca-file=" + tls_->cert(), "--client-cert-auth"});
  }
  return command;
}

}  // namespace lightship::test
