#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "lib/net/connection.h"
#include "lib/net/connection_key.h"
#include "lib/net/peer.h"
#include "lib/net/socket.h"

namespace lightship::net {

// How long a connection waits to be admitted once TCP has connected.
enum class AdmissionWait : uint8_t { kConnectTimeout, kUntilCancelled };

// Connects to the data port of `peer`, and blocks until it has admitted the connection and any TLS
// is set up. Returns the cancellation's reason, or a LinkError when refused or when the key's
// connect_timeout runs out. Returns ResourceExhausted, which blames no peer, if this process has no
// descriptor left.
absl::StatusOr<Connection> ConnectToPeer(const ConnectionKey& key, const Peer& peer,
                                         const Cancellation& cancellation,
                                         AdmissionWait wait = AdmissionWait::kConnectTimeout);

// Connects to a data port that answers link tests, and blocks until some packets of the largest
// size have come back. Errors are as for ConnectToPeer, and the packets have a connect_timeout of
// their own. The other direction takes a test by the peer.
absl::Status TestLink(const ConnectionKey& key, const Peer& peer, const Cancellation& cancellation);

}  // namespace lightship::net
