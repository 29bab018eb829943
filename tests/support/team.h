#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lightship/manager.h"

namespace lightship::test {

// Returns `options` with the lighthouse at `address`, and with long timeouts. Unless they say
// otherwise, no timeout fires on a loaded machine, and the lighthouse's absence is noticed within a
// test's time limit.
Options Patient(const std::string& address, Options options = {});

// The Managers of a whole job in this process, for tests that make the calls themselves.
class Team {
 public:
  // Connects every rank of `replicas` replicas, named a, b, c and so on. Unless `options` says
  // otherwise, min_replicas is all of them.
  Team(int replicas, Options options);

  // Calls `body` for each rank on a thread of its own, and waits for all. `replica` counts from 0.
  // If one throws, asserts fatally or hangs, all Managers are closed so that the rest return.
  void Run(const std::function<void(Manager& manager, int replica)>& body);

  Manager& at(int replica, int rank = 0) { return *managers_.at(replica * ranks_ + rank); }

 private:
  int ranks_;
  std::vector<std::unique_ptr<Manager>> managers_;
};

}  // namespace lightship::test
