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
  explicit Etcd(size_t nodes = 1, const SelfSigned* tls = nullptr);

  std::string address(size_t node = 0) const { return nodes_.at(node)->client.address(); }
  uint16_t port(size_t node = 0) const { return nodes_.at(node)->client.port(); }
  ChildProcess& process(size_t node = 0) { return *nodes_.at(node)->process; }

  // The URI for OpenStore, which names all the nodes.
  std::string uri() const;

  // Restarts it at the same addresses with no data.
  void Wipe();

 private:
  struct Node {
    ReservedPort client;
    ReservedPort peer;
    std::unique_ptr<TempDir> data;
    std::unique_ptr<ChildProcess> process;
  };

  std::vector<std::string> Command(const Node& node) const;

  const SelfSigned* tls_;
  std::vector<std::unique_ptr<Node>> nodes_;
};

}  // namespace lightship::test
