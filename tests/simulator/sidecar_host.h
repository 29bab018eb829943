#pragma once

#include <string>
#include <vector>

#include "lib/protocol/relay/relay.h"
#include "tests/simulator/session_server.h"
#include "tests/simulator/uplink.h"

namespace lightship::sim {

// One sidecar process: the production relay, and a driver for it.
class SidecarHost : public SessionServer, private Uplink::Listener {
 public:
  SidecarHost(World& world, Network& network, const std::string& address, Machines machine,
              std::vector<std::string> lighthouses);

  void BreakStream() { uplink_.Break(/*client_gone=*/true); }

 private:
  void OnHello(protocol::SessionId session, const v1::Hello& hello) override;
  void OnReport(const std::vector<protocol::SessionId>& sessions, v1::Report report) override;
  void OnClose(protocol::SessionId session, bool rank_gone) override;
  void Flush() override;

  void OnOpening() override;
  void OnDelivery(const v1::Delivery& delivery) override;
  void OnClosed() override;

  void Tick();

  protocol::Relay relay_;
  Uplink uplink_;
};

}  // namespace lightship::sim
