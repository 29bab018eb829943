#include "lib/net/local_datagrams.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>

namespace lightship::net {
namespace {

// Opens a socket and calls `attach`, which is bind or connect, with the name.
absl::StatusOr<Descriptor> OpenDatagramSocket(const std::string& name, decltype(&connect) attach) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  Descriptor result(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!result.valid() || attach(result.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) {
    return SystemError("cannot open a Unix socket", errno);
  }
  return result;
}

}  // namespace

absl::StatusOr<Descriptor> BindLocalDatagrams(const std::string& name) {
  return OpenDatagramSocket(name, bind);
}

std::optional<std::string> ReceiveLocalDatagram(const Descriptor& socket) {
  std::array<char, 256> bytes;
  const ssize_t count = recv(socket.get(), bytes.data(), bytes.size(), 0);
  if (count < 0) return std::nullopt;
  return std::string(bytes.data(), count);
}

bool SendLocalDatagram(const std::string& name, const std::string& message, Duration patience) {
  const absl::StatusOr<Descriptor> sender = OpenDatagramSocket(name, connect);
  if (!sender.ok()) return false;
  const Time deadline = Clock::now() + patience;
  while (send(sender->get(), message.data(), message.size(), MSG_NOSIGNAL) < 0) {
    if (errno != EAGAIN || Clock::now() >= deadline) return false;
    pollfd room = {.fd = sender->get(), .events = POLLOUT};
    poll(&room, 1, PollTimeout(deadline));
  }
  return true;
}

}  // namespace lightship::net
