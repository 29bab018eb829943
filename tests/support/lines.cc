#include "tests/support/lines.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "tests/support/wait.h"

namespace lightship::test {

std::pair<net::Descriptor, net::Descriptor> SocketPair() {
  std::array<int, 2> ends{};
  RequireCall("socketpair", socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()));
  return {net::Descriptor(ends[0]), net::Descriptor(ends[1])};
}

void SendLine(const net::Descriptor& socket, const std::string& line) {
  const std::string bytes = line + "\n";
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

std::optional<std::string> LineReader::Read(int timeout_ms) {
  while (buffer_.find('\n') == std::string::npos) {
    pollfd input = {.fd = fd_, .events = POLLIN};
    const int ready = poll(&input, 1, timeout_ms);
    if (ready < 0 && errno == EINTR) continue;
    if (ready <= 0) return std::nullopt;
    std::array<char, 4096> chunk{};
    const ssize_t count = read(fd_, chunk.data(), chunk.size());
    if (count > 0) {
      buffer_.append(chunk.data(), static_cast<size_t>(count));
    } else if (buffer_.empty()) {
      return std::nullopt;
    } else {
      buffer_ += '\n';
    }
  }
  const size_t end = buffer_.find('\n');
  std::string line = buffer_.substr(0, end);
  buffer_.erase(0, end + 1);
  return line;
}

}  // namespace lightship::test
