#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/address.h"
#include "lib/net/socket.h"

// Plain TCP sockets. All are non-blocking and close on exec, with TCP_NODELAY and keepalive, and so
// are those accepted from a listener if accept4 is given the first two flags.
namespace lightship::net {

// If a name resolves to several IP addresses, listens on the first that this machine has. Errors
// give a remedy.
absl::StatusOr<Descriptor> ListenTcp(const Address& address);

// Tries each of the host's IP addresses once. Returns the cancellation's reason, DeadlineExceeded,
// or a SystemError.
absl::StatusOr<Descriptor> ConnectTcp(const Address& address, const Cancellation& cancellation,
                                      Time deadline = kNever);

// What the kernel has counted of the bytes that a connection sends.
struct SendCounters {
  uint64_t acknowledged = 0;
  Duration busy{};        // For how long some have been unacknowledged.
  Duration round_trip{};  // The shortest of late.
  uint64_t queued = 0;    // Those that are unacknowledged now.
};

// Nothing if the kernel does not count all of that, as before Linux 4.10.
std::optional<SendCounters> ReadSendCounters(const Descriptor& socket);

}  // namespace lightship::net
