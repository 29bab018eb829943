#pragma once

#include <functional>
#include <map>
#include <string>

#include "lib/protocol/common/effects.h"
#include "tests/simulator/checker.h"
#include "tests/simulator/world.h"

namespace lightship::sim {

// A compare-and-swap store on a machine of its own. Cut it off to take it down. A write that fails
// may have landed, may land later, or may never.
class Store {
 public:
  using Callback = std::function<void(const protocol::StoreReply&)>;

  Store(World& world, Checker& checker)
      : world_(world), checker_(checker), machine_(world.NewMachine()) {}

  void Call(Process& caller, protocol::StoreRequest request, Callback done);

  void Wipe();

  // Reads and writes behind the lighthouses' backs. A missing key is empty.
  std::string Peek(const std::string& key) const;
  void Poke(const std::string& key, std::string value);

  Machines machine() const { return machine_; }

 private:
  protocol::StoreReply Apply(const protocol::StoreRequest& request);
  void TimeOut(Process& caller, Callback done);

  World& world_;
  Checker& checker_;
  Machines machine_;
  std::map<std::string, protocol::Versioned> values_;
  uint64_t versions_ = 0;
};

}  // namespace lightship::sim
