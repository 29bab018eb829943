#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>

#include "lib/protocol/effects.h"
#include "lib/protocol/lighthouse.h"
#include "server/lighthouse/stream.h"

namespace lightship::server {

// Translates between the channels of streams and the state machine's sessions.
class SessionTable final : public StreamHandler {
 public:
  SessionTable(protocol::Lighthouse& core, size_t max_channels)
      : core_(core), max_channels_(max_channels) {}

  absl::Status OnRequest(Stream& stream, v1::SessionRequest request) override;
  void OnEnd(Stream& stream) override;

  // Queues one delivery on each stream that has any of the sessions.
  void Deliver(protocol::Send send);

  // Closes the sessions' channels, behind whatever has been delivered.
  void HangUp(const std::vector<protocol::SessionId>& sessions);

 private:
  struct Channels {
    std::map<uint64_t, protocol::SessionId> open;
    uint64_t highest = 0;  // Of those ever opened.
  };
  struct Route {
    Stream* stream = nullptr;
    uint64_t channel = 0;
  };

  absl::Status OnHello(Route route, const v1::Hello& hello, Time now);
  absl::Status OnFollowUp(Route route, v1::RankMessage& message, Time now);
  void Multicast(const std::vector<protocol::SessionId>& sessions, v1::Delivery delivery);
  void Forget(protocol::SessionId session);

  protocol::Lighthouse& core_;
  const size_t max_channels_;
  std::unordered_map<Stream*, Channels> streams_;  // From their first Hello on.
  std::unordered_map<protocol::SessionId, Route> routes_;
  uint64_t last_session_ = 0;
};

}  // namespace lightship::server
