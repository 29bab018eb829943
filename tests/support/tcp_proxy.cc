#include "tests/support/tcp_proxy.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <span>
#include <utility>

#include "lib/net/socket.h"

namespace lightship::test {

using Direction = TcpProxy::Direction;

struct TcpProxy::Flow {
  net::Descriptor source;
  uint64_t allowance ABSL_GUARDED_BY(&TcpProxy::mutex_) = kUnlimited;
  uint64_t passed ABSL_GUARDED_BY(&TcpProxy::mutex_) = 0;
  std::string recorded ABSL_GUARDED_BY(&TcpProxy::mutex_);
  bool stalled ABSL_GUARDED_BY(&TcpProxy::mutex_) = false;
};

struct TcpProxy::Connection {
  std::array<Flow, 2> flows;
  net::Cancellation reset;
  bool open ABSL_GUARDED_BY(&TcpProxy::mutex_) = true;
  std::thread thread;
};

namespace {

constexpr size_t kChunkBytes = 32 << 10;

size_t Index(Direction direction) { return static_cast<size_t>(direction); }

void Prepare(const net::Descriptor& socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
}

void Close(net::Descriptor& socket, bool reset) {
  const linger abortive = {.l_onoff = 1, .l_linger = 0};
  if (reset) setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &abortive, sizeof(abortive));
  socket = net::Descriptor();
}

// Blocks. Returns 0 at the end of the stream, and less if it broke or was cancelled.
ssize_t Receive(const net::Descriptor& socket, std::span<std::byte> buffer,
                const net::Cancellation& cancellation) {
  while (!cancellation.cancelled()) {
    const ssize_t count = recv(socket.get(), buffer.data(), buffer.size(), 0);
    if (count >= 0 || errno != EAGAIN) return count;
    std::array<pollfd, 2> waits = {{{socket.get(), POLLIN, 0}, {cancellation.fd(), POLLIN, 0}}};
    poll(waits.data(), waits.size(), -1);
  }
  return -1;
}

}  // namespace

TcpProxy::TcpProxy(uint16_t target_port) : TcpProxy([target_port] { return target_port; }) {}

TcpProxy::TcpProxy(std::function<uint16_t()> pick) : pick_(std::move(pick)) {
  listener_.Listen();
  acceptor_ = std::thread([this] { Accept(); });
}

TcpProxy::~TcpProxy() {
  shutdown(listener_.socket().get(), SHUT_RDWR);
  acceptor_.join();
  Reset();
  // The connections' threads take the mutex as they end, so it must not be held here.
  for (const auto& connection : connections_) connection->thread.join();
}

void TcpProxy::StallAfter(Direction direction, uint64_t bytes) { Allow(direction, bytes, false); }

void TcpProxy::CutAfter(Direction direction, uint64_t bytes) { Allow(direction, bytes, true); }

void TcpProxy::Throttle(Direction direction, uint64_t bytes_per_second) {
  const base::MutexLock lock(mutex_);
  rules_[Index(direction)].bytes_per_second = bytes_per_second;
}

void TcpProxy::Restore() {
  for (const Direction direction : {Direction::kToTarget, Direction::kFromTarget}) {
    Throttle(direction, kUnlimited);
    Allow(direction, kUnlimited, false);
  }
}

void TcpProxy::ChangeByteAt(Direction direction, uint64_t offset) {
  const base::MutexLock lock(mutex_);
  rules_[Index(direction)].change_at = offset;
}

bool TcpProxy::changed_a_byte() const {
  const base::MutexLock lock(mutex_);
  return changed_a_byte_;
}

void TcpProxy::Record() {
  const base::MutexLock lock(mutex_);
  recording_ = true;
}

bool TcpProxy::Carried(const std::string& bytes) const {
  const base::MutexLock lock(mutex_);
  for (const auto& connection : connections_) {
    for (const Flow& flow : connection->flows) {
      if (flow.recorded.find(bytes) != std::string::npos) return true;
    }
  }
  return false;
}

int TcpProxy::Reset() {
  const base::MutexLock lock(mutex_);
  int count = 0;
  for (const auto& connection : connections_) {
    if (!connection->open) continue;
    connection->reset.Cancel(absl::AbortedError("reset"));
    ++count;
  }
  changed_.NotifyAll();
  return count;
}

bool TcpProxy::stalled() const {
  const base::MutexLock lock(mutex_);
  return std::ranges::any_of(connections_, [](const auto& connection) {
    return std::ranges::any_of(connection->flows, &Flow::stalled);
  });
}

std::vector<uint64_t> TcpProxy::passed(Direction direction) const {
  const base::MutexLock lock(mutex_);
  std::vector<uint64_t> counts;
  counts.reserve(connections_.size());
  for (const auto& each : connections_) counts.push_back(each->flows[Index(direction)].passed);
  return counts;
}

void TcpProxy::Allow(Direction direction, uint64_t bytes, bool cut) {
  const base::MutexLock lock(mutex_);
  rules_[Index(direction)].allowance = bytes;
  rules_[Index(direction)].cut = cut;
  for (const auto& connection : connections_) connection->flows[Index(direction)].allowance = bytes;
  changed_.NotifyAll();
}

void TcpProxy::Accept() {
  while (true) {
    net::Descriptor caller(accept4(listener_.socket().get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!caller.valid() && errno == EINVAL) return;  // The listener was shut down.
    if (!caller.valid()) continue;
    net::Descriptor target = ConnectToLoopback(pick_());
    if (!target.valid()) {
      Close(caller, /*reset=*/true);
      continue;
    }
    Prepare(caller);
    Prepare(target);
    const base::MutexLock lock(mutex_);
    Connection& connection = *connections_.emplace_back(std::make_unique<Connection>());
    connection.flows = {{{std::move(caller), rules_[0].allowance},  //
                         {std::move(target), rules_[1].allowance}}};
    connection.thread = std::thread([this, &connection] { Serve(connection); });
  }
}

void TcpProxy::Serve(Connection& connection) {
  std::thread replies([&] { Pump(connection, Direction::kFromTarget); });
  Pump(connection, Direction::kToTarget);
  replies.join();
  const base::MutexLock lock(mutex_);
  for (Flow& flow : connection.flows) Close(flow.source, connection.reset.cancelled());
  connection.open = false;
}

void TcpProxy::Pump(Connection& connection, Direction direction) {
  const net::Descriptor& source = connection.flows[Index(direction)].source;
  const net::Descriptor& sink = connection.flows[1 - Index(direction)].source;
  std::vector<std::byte> buffer(kChunkBytes);
  std::span<std::byte> pending;
  while (true) {
    if (pending.empty()) {
      const ssize_t count = Receive(source, buffer, connection.reset);
      if (count < 0) break;
      if (count == 0) {
        shutdown(sink.get(), SHUT_WR);
        return;
      }
      pending = std::span(buffer).first(static_cast<size_t>(count));
    }
    const size_t admitted = Admit(connection, direction, pending);
    if (admitted == 0 || !net::SendAll(sink, pending.first(admitted), connection.reset).ok()) break;
    pending = pending.subspan(admitted);
  }
  const base::MutexLock lock(mutex_);
  connection.reset.Cancel(absl::AbortedError("broken"));
  changed_.NotifyAll();
}

size_t TcpProxy::Admit(Connection& connection, Direction direction, std::span<std::byte> bytes) {
  const size_t wanted = bytes.size();
  const base::MutexLock lock(mutex_);
  Flow& flow = connection.flows[Index(direction)];
  Rule& rule = rules_[Index(direction)];
  if (rule.bytes_per_second != kUnlimited) {
    const std::chrono::microseconds delay(wanted * 1'000'000 / rule.bytes_per_second);
    changed_.WaitUntil(mutex_, Clock::now() + delay, [&] { return connection.reset.cancelled(); });
  }
  flow.stalled = true;
  changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return flow.allowance > 0 || rule.cut || connection.reset.cancelled();
  });
  flow.stalled = false;
  const size_t admitted = connection.reset.cancelled() ? 0 : std::min(wanted, flow.allowance);
  if (rule.change_at >= flow.passed && rule.change_at - flow.passed < admitted) {
    bytes[std::exchange(rule.change_at, kUnlimited) - flow.passed] ^= std::byte{1};
    changed_a_byte_ = true;
  }
  if (recording_) flow.recorded.append(reinterpret_cast<const char*>(bytes.data()), admitted);
  flow.allowance -= admitted;
  flow.passed += admitted;
  return admitted;
}

}  // namespace lightship::test
