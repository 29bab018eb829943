#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/protocol/common/leader_search.h"
#include "tests/simulator/network.h"

namespace lightship::sim {

// Keeps one stream open for a rank or a sidecar, as net::Uplink does, by the same production rules.
class Uplink {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void OnOpening() = 0;
    virtual void OnDelivery(const v1::Delivery& delivery) = 0;
    // Not called for a stream that Reconnect has ended.
    virtual void OnClosed() = 0;
  };

  // The arguments must outlive this. Nothing happens before Open.
  Uplink(World& world, Network& network, Process& owner, std::vector<std::string> addresses,
         Listener& listener);

  void Open();
  // The messages are lost if there is no stream.
  void Send(std::vector<v1::RankMessage> messages);
  void Reconnect(const std::string& redirect, bool silent);
  // Opens no more streams.
  void Stop() { stopped_ = true; }

  // A fault. With `client_gone`, the server takes it for the owner's death.
  void Break(bool client_gone);

 private:
  void OnResponse(const v1::SessionResponse& response);
  void OnEnded();
  void StartProbe(std::optional<protocol::LeaderSearch::Probe> probe);
  void FinishProbe(const std::string& leader);

  World& world_;
  Network& network_;
  Process& owner_;
  std::vector<std::string> addresses_;
  Listener& listener_;
  protocol::LeaderSearch search_;
  Stream* stream_ = nullptr;
  Stream* probe_ = nullptr;
  bool stopped_ = false;
};

}  // namespace lightship::sim
