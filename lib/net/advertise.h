#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/net/address.h"

// The address that a process gives to other machines, so that they can reach it.
namespace lightship::net {

// Reads an `advertise` setting, which is one of these:
//
//   An interface, such as "ib0". It stands for its IPv4 address, or else for its IPv6 address.
//   A subnet, such as "10.1.0.0/16" or "fd00::/64". It stands for this machine's address in it.
//   A host, which is passed through ReachableHost. An interface of the same name comes first.
//
// Each may be followed by a port, with brackets round an IPv6 number or subnet. A Unix socket is
// returned as it is. InvalidArgument for anything else and for a wildcard. FailedPrecondition, with
// a list of this machine's addresses, if it has none on that interface or in that subnet.
absl::StatusOr<Address> AdvertisedAddress(absl::string_view setting, uint16_t default_port);

// The host of that address, without brackets. InvalidArgument for a Unix socket.
absl::StatusOr<std::string> AdvertisedHost(absl::string_view setting);

// The interface that has the numeric address `host`, or an empty string.
std::string InterfaceOf(const std::string& host);

// Whether `host` is this machine's name, alone or with a domain.
bool IsOwnName(absl::string_view host);

// Returns `host`, unless it is this machine's name and leads only to loopback here, as Debian's
// /etc/hosts has it with 127.0.1.1. Then it returns the address of the interface with the default
// route, or of any other if there is none. May block on DNS.
std::string ReachableHost(const std::string& host);

}  // namespace lightship::net
