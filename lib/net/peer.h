#pragma once

#include <string>

#include "absl/status/status.h"

namespace lightship::net {

// Another rank, and the address of its data port.
struct Peer {
  std::string replica;
  int rank = 0;
  std::string address;
  bool on_this_machine = false;  // There is then no link that more connections could fill better.

  // Such as "b/0".
  std::string name() const;
};

// Returns an Unavailable error such as "the link to b/0 (address) failed: ...". It carries the
// peer's replica, here "b", for SuspectOf.
absl::Status LinkError(const Peer& peer, const absl::Status& cause);

// The replica at the other end of the link that `status` is about, or an empty string.
std::string SuspectOf(const absl::Status& status);

}  // namespace lightship::net
