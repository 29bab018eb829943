#include "lib/net/pending_connections.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>
#include <thread>
#include <utility>

#include "lib/net/fork.h"
#include "lib/net/wire.h"

namespace lightship::net {
namespace {

// Between batches, the visitors already here are heard.
constexpr int kAcceptsPerTurn = 32;
// After a failure that would only repeat. Callers wait in the kernel's backlog meanwhile.
constexpr Duration kRest = std::chrono::milliseconds(20);

}  // namespace

void Refuse(Descriptor socket, Outcome outcome) {
  SendSome(socket, BytesOf(EncodeRefusal(outcome))).IgnoreError();
}

PendingConnections::PendingConnections(Descriptor listener, Descriptor wake, PendingLimits limits,
                                       Consider consider)
    : listener_(std::move(listener)),
      wake_(std::move(wake)),
      limits_(limits),
      consider_(std::move(consider)) {}

void PendingConnections::Reconsider() { Signal(wake_); }

void PendingConnections::Stop() {
  stopped_ = true;
  Signal(wake_);
}

void PendingConnections::Run() {
  while (!stopped_) {
    const std::vector<pollfd> polled = Wait();
    auto next = polled.begin();
    const auto ready = [&next] { return next++->revents != 0; };
    const bool woken = ready();
    const bool called = ready();
    if (woken) Drain(wake_);
    for (Visitor& visitor : std::exchange(parked_, {})) {
      // A parked caller has nothing more to say, so any event means that it has hung up.
      if (ready()) continue;
      if (woken) {
        Offer(visitor);
      } else {
        parked_.push_back(std::move(visitor));
      }
    }
    for (Visitor& visitor : silent_) {
      if (ready()) Hear(visitor);
    }
    Tidy(silent_, limits_.max_silent);
    Tidy(parked_, limits_.max_parked);
    if (called) Accept();
  }
}

// The results are in this order: the event, the listener, the parked, the silent.
std::vector<pollfd> PendingConnections::Wait() const {
  const bool resting = Clock::now() < accept_from_;
  Time deadline = resting ? accept_from_ : kNever;
  std::vector<pollfd> fds = {{wake_.get(), POLLIN, 0}, {resting ? -1 : listener_.get(), POLLIN, 0}};
  for (const Queue* queue : {&parked_, &silent_}) {
    for (const Visitor& visitor : *queue) {
      fds.push_back({visitor.socket.get(), POLLIN, 0});
      deadline = std::min(deadline, visitor.leave_by);
    }
  }
  if (poll(fds.data(), fds.size(), PollTimeout(deadline)) < 0 && errno != EINTR) {
    std::this_thread::sleep_for(kRest);
  }
  return fds;
}

void PendingConnections::Accept() {
  for (int accepted = 0; accepted < kAcceptsPerTurn; ++accepted) {
    Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.valid()) {
      // EMFILE comes even when nobody is calling, and only the first try knows that somebody is.
      const int error = errno;
      if (accepted > 0 || error == EAGAIN || error == ECONNABORTED) return;
      const bool freed = (error == EMFILE || error == ENFILE) && FreeDescriptor();
      if (!freed) accept_from_ = Clock::now() + kRest;
      return;
    }
    HideFromChildren(socket.get());
    Hear(silent_.emplace_back(Visitor{std::move(socket), Clock::now() + limits_.max_stay}));
    Tidy(silent_, limits_.max_silent);
    Tidy(parked_, limits_.max_parked);
  }
}

void PendingConnections::Hear(Visitor& visitor) {
  std::array<char, kHelloBytes> buffer = {};
  const std::span wanted = std::span(buffer).subspan(0, kHelloBytes - visitor.bytes.size());
  const absl::StatusOr<size_t> got = ReceiveSome(visitor.socket, std::as_writable_bytes(wanted));
  if (got.ok()) visitor.bytes.append(buffer.data(), *got);
  const Opening opening = ClassifyOpening(visitor.bytes);
  if (!got.ok() || opening == Opening::kStray) {
    visitor.socket = {};
  } else if (opening == Opening::kOtherVersion) {
    Refuse(std::move(visitor.socket), Outcome::kOtherVersion);
  } else if (visitor.bytes.size() == kHelloBytes) {
    Offer(visitor);
  }
}

// Takes the socket from a visitor that has said all of its hello.
void PendingConnections::Offer(Visitor& visitor) {
  Descriptor socket = std::move(visitor.socket);
  const std::optional<Hello> hello = DecodeHello(visitor.bytes);
  if (!hello) return;
  consider_(*hello, socket);
  if (socket.valid()) parked_.push_back({std::move(socket), visitor.leave_by, visitor.bytes});
}

void PendingConnections::Tidy(Queue& queue, size_t limit) {
  const Time now = Clock::now();
  std::erase_if(queue, [](const Visitor& visitor) { return !visitor.socket.valid(); });
  size_t excess = queue.size() - std::min(queue.size(), limit);
  for (auto visitor = queue.begin(); visitor != queue.end();) {
    if (excess == 0 && visitor->leave_by > now) {
      ++visitor;
      continue;
    }
    if (excess > 0) --excess;
    Refuse(std::move(visitor->socket), Outcome::kCallAgain);
    visitor = queue.erase(visitor);
  }
}

bool PendingConnections::FreeDescriptor() {
  Queue& queue = silent_.empty() ? parked_ : silent_;
  if (queue.empty()) return false;
  Tidy(queue, queue.size() - 1);
  return true;
}

}  // namespace lightship::net
