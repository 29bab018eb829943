#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "tests/support/lighthouses.h"
#include "tests/support/proxied_ports.h"
#include "tests/support/team.h"

namespace lightship::test {

// Replicas a and b, whose connections to each other all pass through proxies that count bytes.
struct TappedPair {
  // Names a connection by the replica and rank that accepted it, and its order of arrival there.
  using Connection = std::tuple<char, int, size_t>;

  explicit TappedPair(int ranks = 1)
      : ranks(ranks),
        proxied_ports(lighthouse.address()),
        team(2, Patient(proxied_ports.address(), {.ranks_per_replica = ranks})) {}

  // Returns the bytes that each connection has carried so far, in both directions.
  std::map<Connection, uint64_t> BytesByConnection() {
    std::map<Connection, uint64_t> bytes;
    for (const char replica : {'a', 'b'}) {
      for (int rank = 0; rank < ranks; ++rank) {
        for (const auto way : {TcpProxy::Direction::kToTarget, TcpProxy::Direction::kFromTarget}) {
          const std::vector<uint64_t> passed = proxied_ports.proxy({replica}, rank).passed(way);
          for (size_t i = 0; i < passed.size(); ++i) bytes[{replica, rank, i}] += passed[i];
        }
      }
    }
    return bytes;
  }

  uint64_t Bytes() {
    uint64_t total = 0;
    for (const auto& [connection, bytes] : BytesByConnection()) total += bytes;
    return total;
  }

  int ranks;
  LocalLighthouse lighthouse;
  ProxiedPorts proxied_ports;
  Team team;
};

}  // namespace lightship::test
