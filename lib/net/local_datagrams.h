#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/socket.h"

// Short messages between processes of one network namespace, on abstract Unix sockets. These need
// no file, so they work under a read-only root. Anybody in the namespace can send to one.
namespace lightship::net {

absl::StatusOr<Descriptor> BindLocalDatagrams(const std::string& name);

// The next message, cut to 256 bytes, if one has come. Does not block.
std::optional<std::string> ReceiveLocalDatagram(const Descriptor& socket);

// Waits for up to `patience` if the receiver's queue is full. False if it was not sent.
bool SendLocalDatagram(const std::string& name, const std::string& message, Duration patience);

}  // namespace lightship::net
