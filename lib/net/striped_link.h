#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/net/background_connect.h"
#include "lib/net/data_port.h"
#include "lib/net/flow_tuner.h"
#include "lib/net/slices.h"
#include "lib/net/tcp.h"

namespace lightship::net {

// A byte stream each way between two ranks, over one or more connections as slices.h describes.
// Flow 0 carries both directions. Any other carries one, and is made by its sender. A flow that is
// no longer used stays open, for the next try. For one thread at a time.
class StripedLink {
 public:
  // `port`, `key` and `peer` must outlive this. The key may change to a later epoch's, once the
  // peer has received all that was sent. Both ends must agree on `sliced`, without which there is
  // only flow 0. The eventfd `wake` is written to when a connection that Send or Receive lacked has
  // come.
  StripedLink(DataPort& port, const ConnectionKey& key, const Peer& peer, bool sliced,
              std::shared_ptr<const Descriptor> wake);

  // Blocks to make flow 0, as ConnectToPeer does. One end calls this before all else.
  absl::Status Connect(const Cancellation& cancellation);

  // As Connection's. After a short result, wait for the socket below and for `wake`.
  absl::StatusOr<size_t> Send(std::span<const iovec> pieces);
  absl::StatusOr<size_t> Receive(std::span<const iovec> pieces);

  // For poll. Each is -1 while its connection has yet to come.
  int send_socket() const { return Outgoing(sending_.flow()).socket().get(); }
  int receive_socket() const { return Incoming(receiving_.flow()).socket().get(); }

  // Asks for what is sent to be spread over that many flows, and connects in the background if need
  // be. If that fails, the link makes do with those that it has for the rest of the epoch. Returns
  // whether the change is complete, and should be called again until it is.
  bool Spread(int flows);

  // What the kernel says that the outgoing flows have done since the last call.
  FlowTuner::Sample Measure();
  // The shortest of late, if flow 0 has come and the kernel says.
  std::optional<Duration> RoundTrip() const;

  uint64_t bytes_sent() const { return bytes_sent_; }
  // The outgoing flows that are open or being made, flow 0 included.
  int flows_held() const { return flows_held_; }

 private:
  const Connection& Outgoing(int flow) const {
    return flow == 0 ? incoming_[0] : outgoing_[flow - 1];
  }
  const Connection& Incoming(int flow) const { return incoming_[flow]; }
  int flows_made() const { return 1 + static_cast<int>(outgoing_.size()); }
  // Claims a connection that the peer makes, unless it has been claimed. False if it has not come.
  bool Claim(int flow);
  void FollowEpoch();

  DataPort& port_;
  const ConnectionKey& key_;
  const Peer& peer_;
  const bool sliced_;
  const std::shared_ptr<const Descriptor> wake_;
  SliceCursor sending_;
  SliceCursor receiving_;
  std::array<Connection, kMaxFlows> incoming_;
  std::vector<Connection> outgoing_;  // From flow 1 on.
  std::unique_ptr<BackgroundConnect> connecting_;
  uint64_t epoch_;               // In which `connecting_` began, and unnamed flows were made.
  bool cannot_connect_ = false;  // In that epoch.
  int flows_held_ = 1;
  int flows_ = 1;         // For the next slice.
  int flows_in_use_ = 1;  // For the last slice that was chosen.
  uint64_t bytes_sent_ = 0;
  std::array<SendCounters, kMaxFlows> counters_;  // Of each outgoing flow, at the last Measure.
};

}  // namespace lightship::net
