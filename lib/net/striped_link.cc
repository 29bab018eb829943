#include "lib/net/striped_link.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"

namespace lightship::net {

StripedLink::StripedLink(DataPort& port, const ConnectionKey& key, const Peer& peer, bool sliced,
                         std::shared_ptr<const Descriptor> wake)
    : port_(port),
      key_(key),
      peer_(peer),
      sliced_(sliced),
      wake_(std::move(wake)),
      sending_(sliced),
      receiving_(sliced),
      epoch_(key.epoch) {}

absl::Status StripedLink::Connect(const Cancellation& cancellation) {
  ASSIGN_OR_RETURN(incoming_[0], ConnectToPeer(key_, peer_, cancellation));
  return absl::OkStatus();
}

bool StripedLink::Claim(int flow) {
  if (incoming_[flow].valid()) return true;
  ConnectionKey key = key_;
  key.flow = flow;
  std::optional<Connection> claimed = port_.TryAccept(key, peer_, wake_);
  if (claimed) incoming_[flow] = *std::move(claimed);
  return incoming_[flow].valid();
}

absl::StatusOr<size_t> StripedLink::Send(std::span<const iovec> pieces) {
  if (!Claim(0)) return 0;
  FollowEpoch();
  const size_t total = TotalBytes(pieces);
  size_t sent = 0;
  for (bool blocked = false; !blocked && sent < total;) {
    if (sending_.MustChoose(total - sent)) sending_.Choose(flows_in_use_ = flows_);
    const std::span<iovec> next = sending_.Next(pieces, sent);
    ASSIGN_OR_RETURN(const size_t moved, Outgoing(sending_.flow()).Send(next));
    blocked = moved < TotalBytes(next);
    ASSIGN_OR_RETURN(const size_t own, sending_.Advance(moved));
    sent += own;
  }
  bytes_sent_ += sent;
  return sent;
}

absl::StatusOr<size_t> StripedLink::Receive(std::span<const iovec> pieces) {
  const size_t total = TotalBytes(pieces);
  size_t received = 0;
  for (bool blocked = false; !blocked && received < total && Claim(receiving_.flow());) {
    const std::span<iovec> next = receiving_.Next(pieces, received);
    ASSIGN_OR_RETURN(const size_t moved, Incoming(receiving_.flow()).Receive(next));
    blocked = moved < TotalBytes(next);
    ASSIGN_OR_RETURN(const size_t own, receiving_.Advance(moved));
    received += own;
  }
  return received;
}

// The peer claims a flow when a marker first names it, and its data port closes the unclaimed ones
// when it opens a new epoch.
void StripedLink::FollowEpoch() {
  if (std::exchange(epoch_, key_.epoch) == key_.epoch) return;
  connecting_.reset();
  cannot_connect_ = false;
  flows_held_ = sending_.flows_named();
  outgoing_.resize(flows_held_ - 1);
  std::fill(counters_.begin() + flows_held_, counters_.end(), SendCounters());
  flows_ = std::min(flows_, flows_held_);
}

bool StripedLink::Spread(int flows) {
  INVARIANT(sliced_ && flows >= 1 && flows <= kMaxFlows);
  FollowEpoch();
  if (auto made = connecting_ != nullptr ? connecting_->Take() : std::nullopt) {
    for (Connection& connection : *made) {
      cannot_connect_ = cannot_connect_ || !connection.valid();
      if (!cannot_connect_) outgoing_.push_back(std::move(connection));
    }
    connecting_.reset();
    flows_held_ = flows_made();
  }
  if (flows > flows_made() && !cannot_connect_) {
    if (connecting_ == nullptr) {
      connecting_ = std::make_unique<BackgroundConnect>(key_, peer_, flows_made(), flows);
      flows_held_ = flows;
    }
    return false;
  }
  flows_ = std::min(flows, flows_made());
  return flows_in_use_ == flows_;
}

std::optional<Duration> StripedLink::RoundTrip() const {
  const std::optional<SendCounters> counters = ReadSendCounters(Outgoing(0).socket());
  return counters ? std::optional(counters->round_trip) : std::nullopt;
}

FlowTuner::Sample StripedLink::Measure() {
  FlowTuner::Sample sample;
  for (int flow = 0; flow < flows_made(); ++flow) {
    const std::optional<SendCounters> now = ReadSendCounters(Outgoing(flow).socket());
    if (!now) continue;
    const SendCounters before = std::exchange(counters_[flow], *now);
    sample.AddBeside({now->acknowledged - before.acknowledged, now->busy - before.busy,
                      now->round_trip, now->queued});
  }
  return sample;
}

}  // namespace lightship::net
