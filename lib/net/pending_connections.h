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
  size_t max_silent = 128;  // Without a whole hello so far. Each takes a descriptor.
  size_t max_parked = 128;  // Waiting for Open.
  Duration max_stay = std::chrono::seconds(10);
};

// Tells a caller why, if its socket takes the bytes at once, and closes the connection.
void Refuse(Descriptor socket, Outcome outcome);

// Accepts connections and holds them, within limits, until their hellos have been judged.
class PendingConnections {
 public:
  // Takes the socket, or leaves it valid to have it parked until the next Reconsider.
  using Consider = std::function<void(const Hello&, Descriptor& socket)>;

  // `wake` is an event for the lobby's own use.
  PendingConnections(Descriptor listener, Descriptor wake, PendingLimits limits, Consider consider);

  // Serves on the calling thread until Stop.
  void Run();

  // Both are for any thread, and do not block.
  void Reconsider();
  void Stop();

 private:
  struct Visitor {
    Descriptor socket;  // Invalid once the visitor has left.
    Time leave_by;
    std::string bytes;
  };
  using Queue = std::deque<Visitor>;  // Oldest first.

  std::vector<pollfd> Wait() const;
  void Accept();
  void Hear(Visitor& visitor);
  void Offer(Visitor& visitor);
  void Tidy(Queue& queue, size_t limit);
  bool FreeDescriptor();

  const Descriptor listener_;
  const Descriptor wake_;
  const PendingLimits limits_;
  const Consider consider_;
  std::atomic<bool> stopped_ = false;
  Queue silent_;
  Queue parked_;
  Time accept_from_;
};

}  // namespace lightship::net
