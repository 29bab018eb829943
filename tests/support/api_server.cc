#include "tests/support/api_server.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <optional>
#include <stdexcept>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "lib/base/random.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

constexpr absl::string_view kKubeconfig = R"(
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
clusters: [{name: test, cluster: {server: "https://$0", certificate-authority: "$1"}}]
users: [{name: admin, user: {token: "$2"}}]
)";

class SharedServer final : public testing::Environment {
 public:
  void TearDown() override { server.reset(); }

  std::optional<ApiServer> server;
};

SharedServer* const kShared =
    static_cast<SharedServer*>(testing::AddGlobalTestEnvironment(new SharedServer));

}  // namespace

ApiServer& ApiServer::Shared() {
  return kShared->server ? *kShared->server : kShared->server.emplace();
}

ApiServer::ApiServer() : admin_token_(absl::BytesToHexString(base::RandomBytes(16))) {
  WriteFile(directory_ / "tokens.csv", admin_token_ + ",admin,admin,system:masters\n");
  WriteFile(directory_ / "kubeconfig",
            absl::Substitute(kKubeconfig, address(), tls_.cert(), admin_token_));
  process_ = std::make_unique<ChildProcess>(ChildProcess::Spec{.command = Command()});
  process_->AwaitLine("Serving securely");
  Await("the API server to be ready", [this] {
    if (!process_->running()) throw std::runtime_error("the API server exited");
    return ChildProcess(KubectlSpec({"get", "--raw=/readyz"})).Wait() == 0;
  });
}

std::vector<std::string> ApiServer::Command() const {
  return {FindProgram("kube-apiserver"),
          "--etcd-servers=http://" + etcd_.address(),
          "--bind-address=127.0.0.1",
          "--advertise-address=127.0.0.1",
          absl::StrCat("--secure-port=", port()),
          "--endpoint-reconciler-type=none",
          "--service-cluster-ip-range=10.0.0.0/24",
          "--authorization-mode=RBAC",
          "--token-auth-file=" + (directory_ / "tokens.csv"),
          "--tls-cert-file=" + tls_.cert(),
          "--tls-private-key-file=" + tls_.key(),
          "--service-account-key-file=" + tls_.cert(),
          "--service-account-signing-key-file=" + tls_.key(),
          "--service-account-issuer=https://" + address()};
}

ChildProcess::Spec ApiServer::KubectlSpec(const std::vector<std::string>& arguments) const {
  ChildProcess::Spec spec = {
      .command = {FindProgram("kubectl"), "--kubeconfig=" + (directory_ / "kubeconfig")},
      .environment = {{"HOME", directory_.path()}}};
  spec.command.insert(spec.command.end(), arguments.begin(), arguments.end());
  return spec;
}

std::string ApiServer::NewNamespace() {
  std::string name = absl::StrCat("test-", ++namespaces_);
  Kubectl({"create", "namespace", name});
  return name;
}

void ApiServer::MountAccount(const std::string& directory, const std::string& space,
                             const std::string& account) const {
  const std::filesystem::path folder = directory;
  std::filesystem::create_directories(folder);
  WriteFile(folder / "namespace", space);
  WriteFile(folder / "ca.crt", ReadFile(tls_.cert()));
  WriteFile(folder / "token",
            account.empty() ? admin_token_ : Kubectl({"create", "token", account, "-n", space}));
}

}  // namespace lightship::test
