#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "lib/protocol/common/effects.h"
#include "tests/simulator/network.h"

namespace lightship::sim {

// What a lighthouse's process and a sidecar's have in common: each channel of each stream is one
// session of the state machine inside.
class SessionServer : public Server {
 public:
  SessionServer(World& world, Network& network, std::string address, Machines machine);

  void Kill(bool silently = false);

  void OnMessage(Stream& stream, v1::RankMessage message) final;
  void OnStreamClosed(Stream& stream, bool client_gone) final;

 protected:
  virtual void OnHello(protocol::SessionId session, const v1::Hello& hello) = 0;
  // There are several sessions only if takes_merged_reports. Closed ones are kNone.
  virtual void OnReport(const std::vector<protocol::SessionId>& sessions, v1::Report report) = 0;
  virtual bool takes_merged_reports() const { return false; }
  virtual void OnClose(protocol::SessionId session, bool rank_gone) = 0;
  // Carries out the state machine's effects. It follows every input.
  virtual void Flush() = 0;

  void Deliver(const protocol::Send& send);
  void HangUp(const std::vector<protocol::SessionId>& sessions);

  World& world_;

 private:
  // A stream's id, and a channel's number in it.
  using Channel = std::pair<uint64_t, uint64_t>;
  struct Route {
    Stream* stream = nullptr;
    uint64_t channel = 0;
    bool relayed = false;
  };

  void Multicast(const std::vector<protocol::SessionId>& sessions, const v1::Delivery& delivery);
  Route Forget(protocol::SessionId session);

  Network& network_;
  std::map<Channel, protocol::SessionId> sessions_;
  std::map<protocol::SessionId, Route> routes_;
  uint64_t last_session_ = 0;
};

}  // namespace lightship::sim
