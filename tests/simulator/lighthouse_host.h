#pragma once

#include <functional>
#include <string>

#include "lib/protocol/lighthouse/lighthouse.h"
#include "tests/simulator/checker.h"
#include "tests/simulator/network.h"
#include "tests/simulator/store.h"

namespace lightship::sim {

// One lighthouse process: the production state machine, and a driver for it.
class LighthouseHost : public Server {
 public:
  struct Surroundings {
    World& world;
    Network& network;
    Store& store;
    Checker& checker;
    std::function<void(const protocol::Event&)>& on_event;
  };

  LighthouseHost(const Surroundings& around, const protocol::LighthouseConfig& config,
                 Machines machine);

  void Kill(bool silently = false);
  // Hands over, and exits when that is stored.
  void Resign();

  const protocol::Lighthouse& core() const { return core_; }

  void OnMessage(protocol::SessionId session, v1::RankMessage message) override;
  void OnStreamClosed(protocol::SessionId session, bool rank_gone) override;

 private:
  void Tick();
  void Flush();
  void Announce(protocol::Send send);
  void Request(protocol::StoreRequest request);
  void Note(const protocol::Event& event);

  Surroundings around_;
  World& world_;
  Duration tick_;
  protocol::Lighthouse core_;
  Sessions sessions_;
};

}  // namespace lightship::sim
