#include "tests/support/etcd.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/store/store.h"
#include "tests/support/wait.h"

namespace lightship::test {

Etcd::Etcd(size_t members, const SelfSigned* tls) : tls_(tls) {
  while (members_.size() < members) members_.push_back(std::make_unique<Member>());
  Wipe();
}

std::string Etcd::uri() const {
  std::vector<std::string> addresses;
  for (const auto& member : members_) addresses.push_back(member->client.address());
  std::string uri = "etcd:" + absl::StrJoin(addresses, ",");
  if (tls_ == nullptr) return uri;
  return absl::StrCat(uri, "?ca=", tls_->cert(), "&cert=", tls_->cert(), "&key=", tls_->key());
}

void Etcd::Wipe() {
  for (const auto& member : members_) member->process.reset();
  for (const auto& member : members_) {
    member->data = std::make_unique<TempDir>();
    member->process =
        std::make_unique<ChildProcess>(ChildProcess::Spec{.command = Command(*member)});
  }
  for (const auto& member : members_) member->process->AwaitLine("ready to serve client requests");
  const auto store = Require(server::OpenStore(uri()));
  Await("etcd to serve", [&] { return store->Read("any").ok(); });
}

std::vector<std::string> Etcd::Command(const Member& member) const {
  std::vector<std::string> cluster;
  for (const auto& each : members_) {
    cluster.push_back(absl::StrCat(each->peer.port(), "=http://", each->peer.address()));
  }
  const std::string client = (tls_ != nullptr ? "https://" : "http://") + member.client.address();
  std::vector<std::string> command = {
      FindProgram("etcd"),
      absl::StrCat("--name=", member.peer.port()),
      "--data-dir=" + member.data->path(),
      "--listen-client-urls=" + client,
      "--advertise-client-urls=" + client,
      "--listen-peer-urls=http://" + member.peer.address(),
      "--initial-advertise-peer-urls=http://" + member.peer.address(),
      "--initial-cluster=" + absl::StrJoin(cluster, ",")};
  // A lone member waits out an election timeout before it serves.
  if (members_.size() == 1)
    command.insert(command.end(), {"--heartbeat-interval=20", "--election-timeout=100"});
  if (tls_ != nullptr) {
    command.insert(command.end(), {"--cert-file=" + tls_->cert(), "--key-file=" + tls_->key(),
                                   "--trusted-ca-file=" + tls_->cert(), "--client-cert-auth"});
  }
  return command;
}

}  // namespace lightship::test
