#pragma once

#include <cstdint>
#include <string>

#include "lib/net/socket.h"

// Blocking TCP sockets on 127.0.0.1, and nowhere else.
namespace lightship::test {

// A free port, held for as long as this lives. Connections to it are refused. It is never handed
// out as a free port, but a server that asks for it by number can listen on it, again and again.
class ReservedPort {
 public:
  ReservedPort();

  // Takes the port over, so that no server can.
  void Listen();

  const net::Descriptor& socket() const { return socket_; }
  uint16_t port() const { return port_; }
  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }

 private:
  net::Descriptor socket_;
  uint16_t port_ = 0;
};

// Invalid if the connection is refused.
net::Descriptor ConnectToLoopback(uint16_t port);

}  // namespace lightship::test
