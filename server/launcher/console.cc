#include "server/launcher/console.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>

#include "absl/strings/string_view.h"

namespace lightship::launcher {
namespace {

constexpr size_t kMostPendingBytes = size_t{256} << 10;

bool Writable() {
  pollfd output = {.fd = STDOUT_FILENO, .events = POLLOUT};
  return poll(&output, 1, 0) > 0;
}

}  // namespace

DisplayStyle Console::Style() {
  const absl::string_view terminal = absl::NullSafeStringView(std::getenv("TERM"));
  const bool live = isatty(STDOUT_FILENO) == 1 && !terminal.empty() && terminal != "dumb";
  return {.live = live,
          .colour = live && absl::NullSafeStringView(std::getenv("NO_COLOR")).empty()};
}

absl::Status Console::Write(const std::string& bytes) {
  if (!error_.ok()) return error_;
  pending_ += bytes;
  absl::string_view rest = pending_;
  // O_NONBLOCK would also change the descriptor for whoever shares it, such as the user's shell.
  // A pipe that polls as writable has room for PIPE_BUF.
  while (!rest.empty() && Writable()) {
    const ssize_t written =
        write(STDOUT_FILENO, rest.data(), std::min<size_t>(rest.size(), PIPE_BUF));
    if (written >= 0) {
      rest.remove_prefix(written);
    } else if (errno == EINTR || errno == EAGAIN) {
      break;
    } else {
      error_ = absl::ErrnoToStatus(errno, "cannot write to standard output");
      rest = {};
    }
  }
  pending_.erase(0, pending_.size() - rest.size());
  return error_;
}

bool Console::full() const { return pending_.size() >= kMostPendingBytes; }

pollfd Console::Interest() const { return {.fd = empty() ? -1 : STDOUT_FILENO, .events = POLLOUT}; }

}  // namespace lightship::launcher
