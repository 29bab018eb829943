#include "tests/support/loopback.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include "tests/support/wait.h"

namespace lightship::test {
namespace {

net::Descriptor NewSocket() {
  return net::Descriptor(RequireCall("socket", socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)));
}

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

}  // namespace

ReservedPort::ReservedPort() : socket_(NewSocket()) {
  sockaddr_in address = Loopback(0);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  const int on = 1;
  RequireCall("setsockopt", setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)));
  RequireCall("bind", bind(socket_.get(), generic, size));
  RequireCall("getsockname", getsockname(socket_.get(), generic, &size));
  port_ = ntohs(address.sin_port);
}

void ReservedPort::Listen() { RequireCall("listen", listen(socket_.get(), SOMAXCONN)); }

net::Descriptor ConnectToLoopback(uint16_t port) {
  net::Descriptor socket = NewSocket();
  const sockaddr_in address = Loopback(port);
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    return {};
  }
  return socket;
}

}  // namespace lightship::test
