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

// Between batches of accepts, the connections that are already pending are read.
constexpr int kAcceptsPerBatch = 32;
// The pause after a failure that would repeat at once. New connections wait in the kernel's backlog
// meanwhile.
constexpr Duration kBackOff = std::chrono::milliseconds(20);

}  // namespace

void Refuse(Descriptor socket, Outcome outcome) {
  SendSome(socket, BytesOf(EncodeRefusal(outcome))).IgnoreError();
}

PendingConnections::PendingConnections(Descriptor listener, Descriptor wake, PendingLimits limits,
                                       HelloHandler on_hello)
    : listener_(std::move(listener)),
      wake_(std::move(wake)),
      limits_(limits),
      on_hello_(std::move(on_hello)) {}

void PendingConnections::Secure(Connection connection, std::function<void(Connection)> done) {
  if (securing_.size() >= limits_.max_securing) return;
  securing_.push_back({std::move(connection), Clock::now() + limits_.max_wait, std::move(done)});
}

void PendingConnections::OfferAgain() { Signal(wake_); }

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
    const bool incoming = ready();
    if (woken) Drain(wake_);
    for (Securing& securing : securing_) {
      if (ready()) Continue(securing);
    }
    std::erase_if(securing_, [now = Clock::now()](const Securing& securing) {
      return !securing.connection.valid() || securing.deadline <= now;
    });
    for (Pending& pending : std::exchange(awaiting_open_, {})) {
      // These peers have sent their whole hello, so any event means that one has closed.
      if (ready()) continue;
      if (woken) {
        HandleHello(pending);
      } else {
        awaiting_open_.push_back(std::move(pending));
      }
    }
    for (Pending& pending : awaiting_hello_) {
      if (ready()) ReadHello(pending);
    }
    Evict(awaiting_hello_, limits_.max_awaiting_hello);
    Evict(awaiting_open_, limits_.max_awaiting_open);
    if (incoming) Accept();
  }
}

// The results are in this order: `wake_`, `listener_`, `securing_`, `awaiting_open_`,
// `awaiting_hello_`.
std::vector<pollfd> PendingConnections::Wait() const {
  const bool backing_off = Clock::now() < accept_from_;
  Time deadline = backing_off ? accept_from_ : kNever;
  std::vector<pollfd> fds = {{wake_.get(), POLLIN, 0},
                             {backing_off ? -1 : listener_.get(), POLLIN, 0}};
  for (const Securing& securing : securing_) {
    fds.push_back({securing.connection.socket().get(), securing.events, 0});
    deadline = std::min(deadline, securing.deadline);
  }
  for (const Queue* queue : {&awaiting_open_, &awaiting_hello_}) {
    for (const Pending& pending : *queue) {
      fds.push_back({pending.socket.get(), POLLIN, 0});
      deadline = std::min(deadline, pending.deadline);
    }
  }
  if (poll(fds.data(), fds.size(), PollTimeout(deadline)) < 0 && errno != EINTR) {
    std::this_thread::sleep_for(kBackOff);
  }
  return fds;
}

void PendingConnections::Accept() {
  for (int accepted = 0; accepted < kAcceptsPerBatch; ++accepted) {
    Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.valid()) {
      // accept4 fails with EMFILE even when no connection is waiting. Only on the first try, just
      // after the poll, is one known to be.
      const int error = errno;
      if (accepted > 0 || error == EAGAIN || error == ECONNABORTED) return;
      const bool freed = (error == EMFILE || error == ENFILE) && FreeDescriptor();
      if (!freed) accept_from_ = Clock::now() + kBackOff;
      return;
    }
    HideFromChildren(socket.get());
    ReadHello(
        awaiting_hello_.emplace_back(Pending{std::move(socket), Clock::now() + limits_.max_wait}));
    Evict(awaiting_hello_, limits_.max_awaiting_hello);
    Evict(awaiting_open_, limits_.max_awaiting_open);
  }
}

void PendingConnections::Continue(Securing& securing) {
  const absl::StatusOr<short> events = securing.connection.Handshake();
  if (!events.ok()) {
    securing.connection = {};
  } else if (*events == 0) {
    securing.done(std::move(securing.connection));
  } else {
    securing.events = *events;
  }
}

void PendingConnections::ReadHello(Pending& pending) {
  std::array<char, kHelloBytes> buffer = {};
  const std::span wanted = std::span(buffer).subspan(0, kHelloBytes - pending.bytes.size());
  const absl::StatusOr<size_t> got = ReceiveSome(pending.socket, std::as_writable_bytes(wanted));
  if (got.ok()) pending.bytes.append(buffer.data(), *got);
  const HelloPrefix prefix = ClassifyHelloPrefix(pending.bytes);
  if (!got.ok() || prefix == HelloPrefix::kStray) {
    pending.socket = {};
  } else if (prefix == HelloPrefix::kOtherVersion) {
    Refuse(std::move(pending.socket), Outcome::kOtherVersion);
  } else if (pending.bytes.size() == kHelloBytes) {
    HandleHello(pending);
  }
}

// Offers a connection whose whole hello has arrived to the handler. Leaves `pending` with no
// socket.
void PendingConnections::HandleHello(Pending& pending) {
  Descriptor socket = std::move(pending.socket);
  const std::optional<Hello> hello = DecodeHello(pending.bytes);
  if (!hello) return;
  on_hello_(*hello, socket);
  if (socket.valid())
    awaiting_open_.push_back({std::move(socket), pending.deadline, pending.bytes});
}

void PendingConnections::Evict(Queue& queue, size_t limit) {
  const Time now = Clock::now();
  std::erase_if(queue, [](const Pending& pending) { return !pending.socket.valid(); });
  size_t excess = queue.size() - std::min(queue.size(), limit);
  for (auto pending = queue.begin(); pending != queue.end();) {
    if (excess == 0 && pending->deadline > now) {
      ++pending;
      continue;
    }
    if (excess > 0) --excess;
    Refuse(std::move(pending->socket), Outcome::kTryAgain);
    pending = queue.erase(pending);
  }
}

bool PendingConnections::FreeDescriptor() {
  Queue& queue = awaiting_hello_.empty() ? awaiting_open_ : awaiting_hello_;
  if (queue.empty()) return false;
  Evict(queue, queue.size() - 1);
  return true;
}

}  // namespace lightship::net
