#pragma once

#include <memory>

#include "lib/net/address.h"

namespace grpc {
class Channel;
}

namespace lightship::net {

// A gRPC channel with a connection of its own, which closes with it and remembers no back-off or
// resolved address. It connects on first use, and never through a proxy.
std::shared_ptr<grpc::Channel> Dial(const Address& address, int max_message_bytes);

}  // namespace lightship::net
