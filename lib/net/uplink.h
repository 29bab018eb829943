#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/net/address.h"
#include "lib/net/credentials.h"
#include "lightship/v1/session.pb.h"

namespace lightship::net {

// Keeps one stream open to one of several lighthouses, from a thread of its own. It is the driver
// of protocol::LeaderSearch, which says where each stream may go. A Dialer picks the one of those
// that answers first, and nothing is sent to any other. Thread-safe.
class Uplink {
 public:
  // Called on the uplink's thread, one at a time. May call Send and Reconnect.
  class Listener {
   public:
    virtual ~Listener() = default;
    // A server has answered, and what is sent from now on goes to a new stream to it.
    virtual void OnOpening() = 0;
    virtual void OnResponse(const v1::SessionResponse& response) = 0;
    // The stream has ended, or a try to open one has failed. Not called for a stream that Reconnect
    // or the destructor has ended.
    // Unauthenticated if the two sides disagree about TLS, and otherwise Unavailable.
    virtual void OnClosed(const absl::Status& why) = 0;
    virtual void OnTick() = 0;
  };

  struct Settings {
    std::vector<Address> addresses;
    Duration tick{};
    int max_message_bytes = 0;
    // Read for each stream, so that certificates can be renewed.
    TlsFiles tls;
  };

  // `listener` must outlive this. Nothing happens before Start.
  Uplink(Settings settings, Listener& listener);
  // Closes the stream, and returns once the listener is no longer being called.
  ~Uplink();

  void Start();

  // Does not block. The messages are lost if there is no stream, or if it breaks. A stream that
  // falls far behind is closed.
  void Send(std::vector<v1::RankMessage> messages);

  // Ends the stream. The next one goes to `redirect` if that is an address, and past this address
  // if it has gone `silent`. Does not block.
  void Reconnect(const std::string& redirect, bool silent);

  // This machine's address on the way to the latest stream's server, or empty if that is loopback.
  // For the listener only.
  std::string local_host() const;

  // Ends the stream, and opens no other. Does not block.
  void Stop();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::net
