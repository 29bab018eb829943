#pragma once

#include <poll.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/net/connection.h"
#include "lib/net/handshake.h"
#include "lib/net/socket.h"

namespace lightship::net {

// Limits on the connections that have not finished the handshake. Past any of them, the oldest is
// told to try again and is closed, so a real peer that is caught in a flood loses only a moment.
struct PendingLimits {
  size_t max_awaiting_hello = 128;  // Those whose hello has not fully arrived.
  size_t max_awaiting_open = 128;   // Those whose epoch has not been opened yet.
  Duration max_wait = std::chrono::seconds(10);
  // Those that have been admitted and are setting up TLS. They have proved the secret, so no
  // stranger can fill this. One too many, or one that takes max_wait, is just closed.
  size_t max_securing = 4096;
};

// Sends a refusal, if the socket takes the bytes at once, and closes the connection.
void Refuse(Descriptor socket, Outcome outcome);

// Accepts connections and holds them, within limits, until they have been admitted or refused.
class PendingConnections {
 public:
  // Called on the serving thread with each complete hello. It either takes the socket, or leaves it
  // valid to keep the connection pending until the next OfferAgain.
  using HelloHandler = std::function<void(const Hello&, Descriptor& socket)>;

  // `wake` is an eventfd that only this object uses, to interrupt its own poll.
  PendingConnections(Descriptor listener, Descriptor wake, PendingLimits limits,
                     HelloHandler on_hello);

  // Serves on the calling thread until Stop.
  void Run();

  // For the handler: holds a connection until its Handshake is complete, and then calls `done` on
  // the serving thread. One that fails is closed.
  void Secure(Connection connection, std::function<void(Connection)> done);

  // OfferAgain passes each connection that awaits its epoch to the handler once more. Any thread
  // may call these two, and they do not block.
  void OfferAgain();
  void Stop();

 private:
  struct Pending {
    Descriptor socket;  // Invalid once the connection has been closed or handed on.
    Time deadline;
    std::string bytes;  // As much of the hello as has arrived.
  };
  using Queue = std::deque<Pending>;  // Oldest first.
  struct Securing {
    Connection connection;  // Invalid once it has been closed or handed on.
    Time deadline;
    std::function<void(Connection)> done;
    short events = POLLIN;
  };

  std::vector<pollfd> Wait() const;
  void Accept();
  static void Continue(Securing& securing);
  void ReadHello(Pending& pending);
  void HandleHello(Pending& pending);
  // Forgets closed connections, and tells expired ones and the oldest beyond `limit` to try again.
  void Evict(Queue& queue, size_t limit);
  // Evicts one connection, to make room for another. Returns false if there is none.
  bool FreeDescriptor();

  const Descriptor listener_;
  const Descriptor wake_;
  const PendingLimits limits_;
  const HelloHandler on_hello_;
  std::atomic<bool> stopped_ = false;
  Queue awaiting_hello_;
  Queue awaiting_open_;
  std::deque<Securing> securing_;
  Time accept_from_;  // The end of the back-off after a failed accept.
};

}  // namespace lightship::net
