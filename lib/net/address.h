#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace lightship::net {

// A host and port, or a Unix socket. Names are resolved when they are used, not here.
struct Address {
  std::string host;  // A name or an IP address, without brackets.
  uint16_t port = 0;
  std::string path;  // Set for a Unix socket.

  bool is_unix() const { return !path.empty(); }

  // True for a Unix socket, a loopback address or "localhost".
  bool is_local() const;
  // True for a host that is no IP address, and so has to be resolved.
  bool is_name() const;
  // 0.0.0.0 or [::].
  bool is_wildcard() const { return host == "0.0.0.0" || host == "::"; }

  // "host:port", "[::1]:port" or "unix:/path". ParseAddress reads it back.
  std::string ToString() const;

  friend bool operator==(const Address&, const Address&) = default;
};

// Reads an address as people type it: with stray spaces, in any case, with http:// or grpc://
// before it and a slash after it, or a bare IPv6 number. The port may be left out if there is a
// default. InvalidArgument names the fault and shows the right form.
absl::StatusOr<Address> ParseAddress(absl::string_view text,
                                     std::optional<uint16_t> default_port = std::nullopt);

// Reads one or more addresses with commas between them.
absl::StatusOr<std::vector<Address>> ParseAddresses(absl::string_view text, uint16_t default_port);

// This machine's name.
std::string HostName();

// The numeric local address from which this machine would reach `target`, or 127.0.0.1 for a Unix
// socket. Sends nothing to it, but may block on DNS. Unavailable while the name does not resolve.
absl::StatusOr<std::string> LocalHostFor(const Address& target);

}  // namespace lightship::net
