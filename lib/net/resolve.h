#pragma once

#include <sys/socket.h>

#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/address.h"
#include "lib/net/socket.h"

namespace lightship::net {

// A numeric host and port, as system calls take it.
struct Endpoint {
  sockaddr_storage storage = {};
  socklen_t length = sizeof storage;

  int family() const { return storage.ss_family; }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

// One endpoint or more, best first. May block on DNS. Unavailable if the name does not resolve,
// and InvalidArgument for a Unix socket.
absl::StatusOr<std::vector<Endpoint>> Resolve(const Address& address);

// The same, but it stops waiting for DNS when cancelled or at the deadline.
absl::StatusOr<std::vector<Endpoint>> Resolve(const Address& address,
                                              const Cancellation& cancellation, Time deadline);

// The endpoint with its host written as a number.
absl::StatusOr<Address> ToAddress(const Endpoint& endpoint);

// The numeric address to which an IP socket is bound.
absl::StatusOr<Address> LocalAddress(const Descriptor& socket);

}  // namespace lightship::net
