#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/base/clock.h"
#include "lib/base/mutex.h"

namespace lightship::net {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// "`action`: reason" for an errno value. ResourceExhausted if this process or machine has run out
// of something, and otherwise Unavailable.
absl::Status SystemError(absl::string_view action, int error);

// A non-blocking eventfd, which polls as readable from Signal until Drain.
absl::StatusOr<Descriptor> MakeEvent();
void Signal(const Descriptor& event);
void Drain(const Descriptor& event);

// The time left until `deadline` as poll takes it: in milliseconds, rounded up, or -1 for kNever.
int PollTimeout(Time deadline);

// A flag with a reason, which interrupts the waits of other threads. It cannot be undone.
// Thread-safe.
class Cancellation {
 public:
  Cancellation();

  // The first reason wins. `why` must not be OK.
  void Cancel(absl::Status why);

  bool cancelled() const { return cancelled_; }

  // OK until cancelled, then the reason.
  absl::Status status() const;

  // For poll: readable once cancelled. If no descriptor could be had, this starts out cancelled.
  int fd() const { return event_.get(); }

 private:
  Descriptor event_;
  std::atomic<bool> cancelled_ = false;
  mutable base::Mutex mutex_;
  absl::Status why_ ABSL_GUARDED_BY(mutex_);
};

// Blocks until `fd` has one of poll's `events`, or an error. Returns the cancellation's reason or
// DeadlineExceeded if that comes first. With an invalid `fd` it only waits.
absl::Status WaitFor(const Descriptor& fd, short events, const Cancellation& cancellation,
                     Time deadline = kNever);

// Sends as much as a non-blocking socket takes now, which may be nothing, and says how much that
// was. Unavailable if the connection broke. No SIGPIPE.
absl::StatusOr<size_t> SendSome(const Descriptor& socket, std::span<const std::byte> bytes);

// The same for receiving. `bytes` must not be empty.
absl::StatusOr<size_t> ReceiveSome(const Descriptor& socket, std::span<std::byte> bytes);

// The same two for scattered memory.
absl::StatusOr<size_t> SendPieces(const Descriptor& socket, std::span<iovec> pieces);
absl::StatusOr<size_t> ReceivePieces(const Descriptor& socket, std::span<iovec> pieces);

// Bounds the time in one call that sends or receives, which a cancellation cannot interrupt.
inline constexpr size_t kMaxBytesPerCall = size_t{2} << 20;

// Calls `move` with an offset and a count until it has moved `total` bytes. Whenever it moves fewer
// than it was asked to, this waits as WaitFor does.
absl::Status MoveAll(size_t total, absl::FunctionRef<absl::StatusOr<size_t>(size_t, size_t)> move,
                     const Descriptor& socket, short events, const Cancellation& cancellation,
                     Time deadline);

// Each blocks until all the bytes have passed through a non-blocking socket. They return the
// cancellation's reason, DeadlineExceeded, or Unavailable if the connection broke. No SIGPIPE.
absl::Status SendAll(const Descriptor& socket, std::span<const std::byte> bytes,
                     const Cancellation& cancellation, Time deadline = kNever);
absl::Status ReceiveAll(const Descriptor& socket, std::span<std::byte> bytes,
                        const Cancellation& cancellation, Time deadline = kNever);

}  // namespace lightship::net
