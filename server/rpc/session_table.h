#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lib/protocol/common/effects.h"
#include "server/rpc/stream.h"

namespace lightship::server {

// A state machine that ranks talk to. protocol::Lighthouse states the contract of these calls.
class SessionHandler {
 public:
  virtual ~SessionHandler() = default;
  virtual void OnHello(protocol::SessionId session, const v1::Hello& hello, Time now) = 0;
  // There are several sessions only if takes_merged_reports. Closed ones are SessionId::kNone.
  virtual void OnReport(std::span<const protocol::SessionId> sessions, v1::Report report,
                        Time now) = 0;
  virtual void OnClose(protocol::SessionId session, bool rank_gone, Time now) = 0;
  virtual bool takes_merged_reports() const { return false; }
};

// Translates between the channels of streams and the state machine's sessions.
class SessionTable final : public StreamHandler {
 public:
  SessionTable(SessionHandler& core, size_t max_channels)
      : core_(core), max_channels_(max_channels) {}

  absl::Status OnMessage(Stream& stream, v1::RankMessage message) override;
  void OnEnd(Stream& stream) override;

  // Queues one delivery on each stream that has any of the sessions.
  void Deliver(protocol::Send send);

  // Closes the sessions' channels. Deliveries that are already queued go out first.
  void HangUp(const std::vector<protocol::SessionId>& sessions);

  // Each stream that has had a Welcome is told this list, together with its next delivery.
  void SetLighthouses(std::vector<std::string> addresses);

 private:
  struct Channels {
    Stream* stream = nullptr;
    absl::flat_hash_map<uint64_t, protocol::SessionId> open;
    std::vector<uint64_t> addressed;  // Empty outside Multicast.
    uint64_t highest = 0;             // The highest channel ever opened on the stream.
    uint64_t lighthouses_told = 0;    // The version of the list that it last got, or 0.
  };
  struct Route {
    Channels* channels = nullptr;
    uint64_t channel = 0;
    bool relayed = false;
  };

  absl::Status OnHello(Stream& stream, uint64_t channel, const v1::Hello& hello, Time now);
  absl::Status OnFollowUp(Stream& stream, v1::RankMessage& message, Time now);
  absl::Status OnMergedReport(const Channels& channels, v1::RankMessage& message, Time now);
  void Multicast(const std::vector<protocol::SessionId>& sessions, v1::Delivery delivery);
  void Forget(protocol::SessionId session);

  SessionHandler& core_;
  const size_t max_channels_;
  std::unordered_map<Stream*, Channels> streams_;  // A stream is added at its first Hello.
  absl::flat_hash_map<protocol::SessionId, Route> routes_;
  uint64_t last_session_ = 0;
  std::vector<std::string> lighthouses_;
  uint64_t lighthouses_version_ = 1;
};

}  // namespace lightship::server
