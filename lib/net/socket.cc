#include "lib/net/socket.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"
#include "lib/base/wait_hook.h"

namespace lightship::net {
namespace {

absl::StatusOr<size_t> NothingOrError(absl::string_view action, int error) {
  if (error == EAGAIN || error == EINTR) return 0;
  return absl::UnavailableError(SystemError(action, error).message());
}

}  // namespace

Descriptor::Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  const Descriptor old(std::exchange(fd_, std::exchange(other.fd_, -1)));
  return *this;
}

Descriptor::~Descriptor() {
  if (valid()) close(fd_);
}

absl::Status SystemError(absl::string_view action, int error) {
  const std::string message = absl::StrCat(action, ": ", std::generic_category().message(error));
  if (error == EMFILE) return absl::ResourceExhaustedError(message + "; raise `ulimit -n`");
  if (error == ENFILE || error == ENOMEM || error == ENOBUFS) {
    return absl::ResourceExhaustedError(message);
  }
  return absl::UnavailableError(message);
}

absl::StatusOr<Descriptor> MakeEvent() {
  Descriptor event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.valid()) return SystemError("cannot make an eventfd", errno);
  return event;
}

void Signal(const Descriptor& event) { eventfd_write(event.get(), 1); }

void Drain(const Descriptor& event) {
  eventfd_t count = 0;
  eventfd_read(event.get(), &count);
}

int PollTimeout(Time deadline) {
  if (deadline == kNever) return -1;
  const Time now = Clock::now();
  if (deadline <= now) return 0;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - now);
  return static_cast<int>(std::min<int64_t>(left.count(), std::numeric_limits<int>::max()));
}

Cancellation::Cancellation() {
  if (absl::StatusOr<Descriptor> event = MakeEvent(); event.ok()) {
    event_ = *std::move(event);
  } else {
    Cancel(event.status());
  }
}

void Cancellation::Cancel(absl::Status why) {
  INVARIANT(!why.ok());
  const base::MutexLock lock(mutex_);
  if (cancelled_) return;
  why_ = std::move(why);
  cancelled_ = true;
  if (event_.valid()) Signal(event_);
}

absl::Status Cancellation::status() const {
  const base::MutexLock lock(mutex_);
  return why_;
}

absl::Status WaitFor(const Descriptor& fd, short events, const Cancellation& cancellation,
                     Time deadline) {
  std::array<pollfd, 2> fds = {{{fd.get(), events, 0}, {cancellation.fd(), POLLIN, 0}}};
  while (!cancellation.cancelled()) {
    // Readiness is looked at before the clock, so that a pause of this process times nothing out.
    const int ready =
        poll(fds.data(), fds.size(), PollTimeout(std::min(deadline, base::WaitHook::due())));
    if (ready < 0 && errno != EINTR) return SystemError("cannot poll", errno);
    if (ready <= 0) base::WaitHook::Poll();
    if (cancellation.cancelled()) break;
    if (ready > 0) return absl::OkStatus();
    if (ready == 0 && Clock::now() >= deadline) return absl::DeadlineExceededError("timed out");
  }
  return cancellation.status();
}

absl::StatusOr<size_t> SendPieces(const Descriptor& socket, std::span<iovec> pieces) {
  const msghdr message = {.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  const ssize_t sent = sendmsg(socket.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent < 0) return NothingOrError("cannot send", errno);
  return static_cast<size_t>(sent);
}

absl::StatusOr<size_t> ReceivePieces(const Descriptor& socket, std::span<iovec> pieces) {
  msghdr message = {.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  const ssize_t got = recvmsg(socket.get(), &message, MSG_DONTWAIT);
  if (got < 0) return NothingOrError("cannot receive", errno);
  if (got == 0) return absl::UnavailableError("the other end closed the connection");
  return static_cast<size_t>(got);
}

absl::StatusOr<size_t> SendSome(const Descriptor& socket, std::span<const std::byte> bytes) {
  iovec piece = {const_cast<std::byte*>(bytes.data()), bytes.size()};
  return SendPieces(socket, {&piece, 1});
}

absl::StatusOr<size_t> ReceiveSome(const Descriptor& socket, std::span<std::byte> bytes) {
  iovec piece = {bytes.data(), bytes.size()};
  return ReceivePieces(socket, {&piece, 1});
}

absl::Status MoveAll(size_t total, absl::FunctionRef<absl::StatusOr<size_t>(size_t, size_t)> move,
                     const Descriptor& socket, short events, const Cancellation& cancellation,
                     Time deadline) {
  for (size_t at = 0; at < total;) {
    base::WaitHook::Poll();
    if (cancellation.cancelled()) return cancellation.status();
    const size_t count = std::min(total - at, kMaxBytesPerCall);
    ASSIGN_OR_RETURN(const size_t moved, move(at, count));
    at += moved;
    if (moved < count) RETURN_IF_ERROR(WaitFor(socket, events, cancellation, deadline));
  }
  return absl::OkStatus();
}

absl::Status SendAll(const Descriptor& socket, std::span<const std::byte> bytes,
                     const Cancellation& cancellation, Time deadline) {
  const auto send = [&](size_t at, size_t count) {
    return SendSome(socket, bytes.subspan(at, count));
  };
  return MoveAll(bytes.size(), send, socket, POLLOUT, cancellation, deadline);
}

absl::Status ReceiveAll(const Descriptor& socket, std::span<std::byte> bytes,
                        const Cancellation& cancellation, Time deadline) {
  const auto receive = [&](size_t at, size_t count) {
    return ReceiveSome(socket, bytes.subspan(at, count));
  };
  return MoveAll(bytes.size(), receive, socket, POLLIN, cancellation, deadline);
}

}  // namespace lightship::net
