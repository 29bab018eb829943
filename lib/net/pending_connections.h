#pragma once

#include <poll.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/net/handshake.h"
#include "lib/net/socket.h"

namespace lightship::net {

// Limits on the connections that have proved nothing yet. Past any of them the oldest is told to
// call again and is closed, so a real peer that is caught in a flood loses only a moment.
struct PendingLimits {
  size_t max_awaiting_hello = 128;  // Without a whole hello so far. Each takes a descriptor.
  size_t max_awaiting_open = 128;   // Waiting for Open.
  Duration max_wait = std::chrono::seconds(10);
};

// Tells a caller why, if its socket takes the bytes at once, and closes the connection.
void Refuse(Descriptor socket, Outcome outcome);

// Accepts connections and holds them, within limits, until their hellos have been judged.
class PendingConnections {
 public:
  // Takes the socket, or leaves it valid to have it parked until the next OfferAgain.
  using HelloHandler = std::function<void(const Hello&, Descriptor& socket)>;

  // `wake` is an event for the lobby's own use.
  PendingConnections(Descriptor listener, Descriptor wake, PendingLimits limits,
                     HelloHandler on_hello);

  // Serves on the calling thread until Stop.
  void Run();

  // Both are for any thread, and do not block.
  void OfferAgain();
  void Stop();

 private:
  struct Pending {
    Descriptor socket;  // Invalid once the pending has left.
    Time deadline;
    std::string bytes;
  };
  using Queue = std::deque<Pending>;  // Oldest first.

  std::vector<pollfd> Wait() const;
  void Accept();
  void ReadHello(Pending& pending);
  void HandleHello(Pending& pending);
  void Evict(Queue& queue, size_t limit);
  bool FreeDescriptor();

  const Descriptor listener_;
  const Descriptor wake_;
  const PendingLimits limits_;
  const HelloHandler on_hello_;
  std::atomic<bool> stopped_ = false;
  Queue awaiting_hello_;
  Queue awaiting_open_;
  Time accept_from_;
};

}  // namespace lightship::net
