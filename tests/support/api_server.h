#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/support/etcd.h"

namespace lightship::test {

// A real kube-apiserver on loopback, with RBAC and its own etcd. No controller or kubelet runs.
class ApiServer {
 public:
  // Calls NeedPrograms for the programs that this needs.
  static bool Needed() { return NeedPrograms({"etcd", "kube-apiserver", "kubectl"}); }

  // It takes seconds to start, so a program's tests share one. For the main thread only.
  static ApiServer& Shared();

  ApiServer();

  std::string address() const { return port_.address(); }
  uint16_t port() const { return port_.port(); }

  // Runs kubectl as the administrator of this server and with no other configuration.
  ChildProcess::Spec KubectlSpec(const std::vector<std::string>& arguments) const;
  std::string Kubectl(const std::vector<std::string>& arguments) const {
    return RunProgram(KubectlSpec(arguments));
  }

  // Creates a namespace, and returns its name.
  std::string NewNamespace();

  // Fills `directory` as a kubelet does for a pod: with a new token of the service account, or the
  // administrator's if `account` is empty.
  void MountAccount(const std::string& directory, const std::string& space,
                    const std::string& account) const;

 private:
  std::vector<std::string> Command() const;

  TempDir directory_;
  SelfSigned tls_;
  std::string admin_token_;
  Etcd etcd_;
  ReservedPort port_;
  std::unique_ptr<ChildProcess> process_;
  int namespaces_ = 0;
};

}  // namespace lightship::test
