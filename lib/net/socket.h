#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <span>

#include "absl/status/status.h"
#include "lib/base/clock.h"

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

// Ends the waits of other threads. It cannot be undone. Thread-safe.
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
  mutable std::mutex mutex_;
  absl::Status why_;
};

// Each blocks until all the bytes have passed through a non-blocking socket. They return the
// cancellation's reason, DeadlineExceeded, or Unavailable if the connection broke. No SIGPIPE.
absl::Status SendAll(const Descriptor& socket, std::span<const std::byte> bytes,
                     const Cancellation& cancellation, Time deadline = kNever);
absl::Status ReceiveAll(const Descriptor& socket, std::span<std::byte> bytes,
                        const Cancellation& cancellation, Time deadline = kNever);

}  // namespace lightship::net
