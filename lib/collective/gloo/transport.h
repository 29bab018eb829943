#pragma once

#include <poll.h>

#include <cstddef>
#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lib/collective/backend.h"
#include "lib/collective/gloo/frame.h"
#include "lib/net/data_port.h"
#include "lib/net/link_spreader.h"
#include "lib/net/socket.h"
#include "lib/net/striped_link.h"

namespace lightship::collective {

// The exception that a Transport throws. Gloo's algorithms ignore what a wait returns, so only a
// throw stops them.
struct TransportError : std::exception {
  explicit TransportError(absl::Status status) : status(std::move(status)) {}
  absl::Status status;
};

// Counts the transfers that have finished and have not been waited for.
struct Completions {
  int count = 0;
  int last_peer = -1;
};

// Ordered messages between the ranks of a group. One thread uses it, and bytes move only inside
// its calls, so nothing touches a buffer behind that thread's back. Any call may throw
// TransportError; after that, the destructor is the only thing left to call.
//
// Two ranks connect when they first have a message: the lower connects, and the higher accepts.
// Connecting needs only the peer's data port and not its backend, so no order of connections can
// deadlock. With GroupSpec::flows, a sender adds connections in the background where that is
// faster.
class Transport {
 public:
  // The arguments must outlive it.
  Transport(net::DataPort& data_port, const GroupSpec& spec, const net::Cancellation& cancellation);

  // Connects now to those of `peers` for which this rank is the one to do so. It does so side by
  // side, since each takes two round trips or three.
  void ConnectEarly(std::span<const int> peers);

  // Names the collective that the next messages, either way, must belong to.
  void Begin(CallPosition position, const Signature& call);

  // Each queues a message, which counts in `done` once `payload` is free again.
  void Send(int peer, std::span<std::byte> payload, Completions& done);
  void Receive(int peer, std::span<std::byte> payload, Completions& done);

  // Moves all queued messages along until `done` has a completion, and takes it.
  void Wait(Completions& done);

  // To the farthest of the peers that have been used, with no queue on the way. Nothing if the
  // kernel does not say.
  std::optional<Duration> LongestRoundTrip() const;

 private:
  struct Message {
    EncodedFrame header{};
    std::span<std::byte> payload;
    Completions* done = nullptr;
    size_t moved = 0;  // Of the header and the payload together.
  };

  // One direction of a link.
  struct Stream {
    std::deque<Message> queue;
    bool blocked = false;  // No use in trying until poll says so.
  };

  struct Link {
    const GroupPeer* remote = nullptr;
    std::unique_ptr<net::StripedLink> bytes;
    Stream out;
    Stream in;
  };

  Link* Find(int peer);
  Link& Add(int peer);
  Link& Connect(int peer);
  bool Advance(Link& link, Stream& stream);
  void CheckHeader(Link& link, const Message& message);
  void Poll();
  Frame FrameFor(std::span<std::byte> payload) const { return {position_, call_, payload.size()}; }

  net::DataPort& data_port_;
  const GroupSpec& spec_;
  const net::Cancellation& cancellation_;
  std::shared_ptr<const net::Descriptor> incoming_;  // An eventfd: a peer has connected.
  std::deque<Link> links_;                           // One for each peer used so far.
  std::optional<net::LinkSpreader> spreader_;
  std::vector<pollfd> polled_;
  CallPosition position_;
  Signature call_;
};

}  // namespace lightship::collective
