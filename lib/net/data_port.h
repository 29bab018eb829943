#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "lib/net/address.h"
#include "lib/net/connection.h"
#include "lib/net/connection_key.h"
#include "lib/net/peer.h"
#include "lib/net/pending_connections.h"
#include "lib/net/socket.h"

namespace lightship::net {

// For Accept: any peer that has connected.
inline const Peer kAnyPeer = {};

// A rank's one data port, for collectives and healing alike. One thread accepts connections, sets
// up their TLS if the key asks for that, and holds each until it is claimed. A connection that
// fails the handshake or is slow about it is closed, with no effect on the others. Sockets are
// non-blocking, with TCP_NODELAY and keepalive. Peers connect to it with ConnectToPeer.
// Thread-safe.
class DataPort {
 public:
  // Listens on `address` and nowhere else. Port 0 takes a free one.
  static absl::StatusOr<std::unique_ptr<DataPort>> Listen(const Address& address,
                                                          PendingLimits limits = {});

  ~DataPort();

  // As given to Listen, with the real port.
  const Address& address() const;

  // Starts to admit connections of the key's epoch, whatever their purpose, and closes the
  // unclaimed ones of any other. Peers may learn of an epoch first: those that connect before this
  // are kept waiting, not refused.
  void Open(const ConnectionKey& key);

  // Starts to answer the peers that call TestLink with this key. It outlasts every Open.
  void AnswerLinkTests(const ConnectionKey& key);

  // Blocks until `peer` has connected with this key, or until cancelled, and returns the
  // connection. Several from one peer are returned in order.
  absl::StatusOr<Connection> Accept(const ConnectionKey& key, const Peer& peer,
                                    const Cancellation& cancellation);

  // Accept without blocking, for a caller with its own poll loop. Returns the connection if `peer`
  // has connected. Otherwise it returns nothing, and the eventfd `wake` is written to once it has.
  // The data port keeps `wake` until then, or until the next Open, which also writes to it. After
  // any write, try again.
  std::optional<Connection> TryAccept(const ConnectionKey& key, const Peer& peer,
                                      std::shared_ptr<const Descriptor> wake);

 private:
  class Impl;
  explicit DataPort(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::net
