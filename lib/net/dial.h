#pragma once

#include <memory>
#include <string>

#include "lib/base/clock.h"
#include "lib/net/address.h"
#include "lib/net/credentials.h"

namespace grpc {
class Channel;
}

namespace lightship::net {

// A server, and the name that its certificate must have.
struct Target {
  explicit Target(const Address& configured);

  // The target for a leader that this server has named. If that has only a numeric address, like a
  // pod behind a service, its certificate must have this server's name.
  Target RedirectedTo(const Address& leader) const;

  // The same server, at one of the numeric addresses that its name resolves to.
  Target At(const Address& number) const;

  // The address, and the name too if that differs. For messages.
  std::string ToString() const;

  Address address;
  std::string name;
};

// A gRPC channel with a connection of its own, which closes with it and remembers no back-off or
// resolved address. It connects on first use, and never through a proxy. It gives up
// connecting after `connect_timeout`, and holds its socket until then even if it is closed.
std::shared_ptr<grpc::Channel> Dial(const Target& target, const TlsKeys& tls, int max_message_bytes,
                                    Duration connect_timeout = std::chrono::seconds(20));

}  // namespace lightship::net
