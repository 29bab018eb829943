#pragma once

#include <functional>
#include <string>

#include "lib/protocol/lighthouse/lighthouse.h"
#include "tests/simulator/checker.h"
#include "tests/simulator/session_server.h"
#include "tests/simulator/store.h"

namespace lightship::sim {

// One lighthouse process: the production state machine, and a driver for it.
class LighthouseHost : public SessionServer {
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

  // Hands over, and exits when that is stored.
  void Resign();

  // An operator's request. Returns its warning, if any.
  std::string Drain(const std::string& replica);
  v1::SetCordonResponse SetCordon(const std::string& node, bool cordoned);

  const protocol::Lighthouse& core() const { return core_; }

 private:
  void OnHello(protocol::SessionId session, const v1::Hello& hello) override;
  void OnReport(const std::vector<protocol::SessionId>& sessions, v1::Report report) override;
  bool takes_merged_reports() const override { return true; }
  void OnClose(protocol::SessionId session, bool rank_gone) override;
  void Flush() override;

  void Tick();
  void Announce(const protocol::Send& send);
  void Request(protocol::StoreRequest request);
  void Note(const protocol::Event& event);

  Surroundings around_;
  Duration tick_;
  protocol::Lighthouse core_;
  Sessions sessions_;
};

}  // namespace lightship::sim
