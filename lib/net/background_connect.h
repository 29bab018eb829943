#pragma once

#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "lib/net/connect.h"

namespace lightship::net {

// Makes several connections to one peer side by side, on threads of its own.
class BackgroundConnect {
 public:
  // Connects once for each ConnectionKey::flow from `first` to before `end`.
  BackgroundConnect(ConnectionKey key, const Peer& peer, int first, int end);
  // Drops what has not been taken. It never waits for the network.
  ~BackgroundConnect();

  // Nothing until all have ended. Then the connections in order, of which those that failed are not
  // valid.
  std::optional<std::vector<Connection>> Take();

 private:
  Cancellation cancellation_;
  std::vector<Connection> made_;
  std::atomic<int> running_;
  std::vector<std::thread> threads_;
};

}  // namespace lightship::net
