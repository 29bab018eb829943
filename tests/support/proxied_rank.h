#pragma once

#include <memory>
#include <random>
#include <string>

#include "lib/net/data_port.h"
#include "tests/support/tcp_proxy.h"
#include "tests/support/wait.h"

namespace lightship::test {

// A rank's data port behind a proxy, open for epoch 1.
struct ProxiedRank {
  ProxiedRank(const std::string& replica, bool encrypt)
      : key{.job = "job",
            .epoch = 1,
            .secret = "the secret",
            .self = replica + "/0",
            .connect_timeout = kPatience,
            .encrypt = encrypt},
        peer{replica, 0, proxy.address()} {
    port->Open(key);
  }

  std::unique_ptr<net::DataPort> port = Require(net::DataPort::Listen({"127.0.0.1", 0}));
  TcpProxy proxy{port->address().port};
  net::ConnectionKey key;
  net::Peer peer;
};

inline std::string SeededBytes(size_t count, unsigned seed) {
  std::minstd_rand random(seed);
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random() >> 8);
  return bytes;
}

}  // namespace lightship::test
