#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/support/child_process.h"
#include "tests/support/loopback.h"
#include "tests/support/programs.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {

// A real etcd cluster on loopback.
class Etcd {
 public:
  // Returns once it serves. With `tls`, which must outlive it, clients need that certificate.
  explicit Etcd(size_t members = 1, const SelfSigned* tls = nullptr);

  std::string address(size_t member = 0) const { return members_.at(member)->client.address(); }
  uint16_t port(size_t member = 0) const { return members_.at(member)->client.port(); }
  ChildProcess& process(size_t member = 0) { return *members_.at(member)->process; }

  // For OpenStore, with all members.
  std::string uri() const;

  // Restarts it at the same addresses with no data.
  void Wipe();

 private:
  struct Member {
    ReservedPort client;
    ReservedPort peer;
    std::unique_ptr<TempDir> data;
    std::unique_ptr<ChildProcess> process;
  };

  std::vector<std::string> Command(const Member& member) const;

  const SelfSigned* tls_;
  std::vector<std::unique_ptr<Member>> members_;
};

}  // namespace lightship::test
