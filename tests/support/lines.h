#pragma once

#include <optional>
#include <string>
#include <utility>

#include "lib/net/socket.h"

// Lines of text between a test and what it has started.
namespace lightship::test {

// Two connected sockets. Unlike a pipe, they raise no SIGPIPE.
std::pair<net::Descriptor, net::Descriptor> SocketPair();

// Does nothing if the reader has gone.
void SendLine(const net::Descriptor& socket, const std::string& line);

class LineReader {
 public:
  explicit LineReader(int fd) : fd_(fd) {}

  // Blocks for the next line. Returns nothing at the end of the input.
  std::optional<std::string> Next() { return Read(/*timeout_ms=*/-1); }

  // Does not block. Returns nothing unless a whole line has arrived.
  std::optional<std::string> Poll() { return Read(/*timeout_ms=*/0); }

 private:
  std::optional<std::string> Read(int timeout_ms);

  int fd_;
  std::string buffer_;
};

}  // namespace lightship::test
