#include "lib/net/tcp.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/fork.h"
#include "lib/net/resolve.h"

namespace lightship::net {
namespace {

// A link that goes silent while this end waits to receive is given up after 25 s. TCP_USER_TIMEOUT
// is no use here: it also cuts off a healthy peer that is merely not reading yet.
constexpr int kIdleSeconds = 10;
constexpr int kSecondsBetweenProbes = 3;
constexpr int kProbes = 5;

// The start of the kernel's tcp_info, of which the C library's header may have less.
struct TcpInfo {
  std::array<std::byte, 120> before_bytes_acked;
  uint64_t bytes_acked;
  std::array<std::byte, 20> before_min_rtt;
  uint32_t min_rtt_us;
  std::array<std::byte, 16> before_busy_time;
  uint64_t busy_time_us;
};
static_assert(offsetof(TcpInfo, busy_time_us) == 168);

void SetOption(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// Leaves errno set if the result is not valid.
Descriptor NewSocket(const Endpoint& endpoint) {
  Descriptor result(socket(endpoint.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!result.valid()) return result;
  HideFromChildren(result.get());
  SetOption(result, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(result, IPPROTO_TCP, TCP_KEEPIDLE, kIdleSeconds);
  SetOption(result, IPPROTO_TCP, TCP_KEEPINTVL, kSecondsBetweenProbes);
  SetOption(result, IPPROTO_TCP, TCP_KEEPCNT, kProbes);
  SetOption(result, SOL_SOCKET, SO_KEEPALIVE, 1);
  // Lets a restarted rank take its port back while old connections linger in TIME_WAIT.
  SetOption(result, SOL_SOCKET, SO_REUSEADDR, 1);
  return result;
}

absl::Status ListenError(const std::string& action, int error) {
  const auto explain = [&](absl::string_view cause) {
    return absl::FailedPreconditionError(absl::StrCat(action, ": ", cause));
  };
  switch (error) {
    case EADDRINUSE:
      return explain(
          "the port is in use; stop what is using it, or set data_port to another port, or to 0 "
          "for any free one");
    case EADDRNOTAVAIL:
      return explain("this machine has no such address; set advertise to one that it has");
    case EACCES:
      return explain("permission denied; set data_port to a port above 1023");
    default:
      return SystemError(action, error);
  }
}

absl::StatusOr<Descriptor> Connect(const Endpoint& endpoint, const Cancellation& cancellation,
                                   Time deadline) {
  Descriptor socket = NewSocket(endpoint);
  if (!socket.valid()) return SystemError("cannot make a socket", errno);
  int error = connect(socket.get(), endpoint.get(), endpoint.length) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    RETURN_IF_ERROR(WaitFor(socket, POLLOUT, cancellation, deadline));
    socklen_t length = sizeof error;
    getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  }
  if (error != 0) return SystemError("cannot connect", error);
  return socket;
}

}  // namespace

absl::StatusOr<Descriptor> ListenTcp(const Address& address) {
  const std::string action = "cannot listen on " + base::Printable(address.ToString());
  const absl::StatusOr<std::vector<Endpoint>> endpoints = Resolve(address);
  if (!endpoints.ok()) return base::Annotate(endpoints.status(), action);
  int error = 0;
  for (const Endpoint& endpoint : *endpoints) {
    Descriptor socket = NewSocket(endpoint);
    if (socket.valid() && bind(socket.get(), endpoint.get(), endpoint.length) == 0 &&
        listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
    error = errno;
    // If the port is in use on one IP address, do not try the next: peers that connect by name
    // would reach the other listener.
    if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) break;
  }
  return ListenError(action, error);
}

absl::StatusOr<Descriptor> ConnectTcp(const Address& address, const Cancellation& cancellation,
                                      Time deadline) {
  if (cancellation.cancelled()) return cancellation.status();
  ASSIGN_OR_RETURN(const std::vector<Endpoint> endpoints, Resolve(address, cancellation, deadline));
  absl::StatusOr<Descriptor> socket;
  auto untried = static_cast<int>(endpoints.size());
  for (const Endpoint& endpoint : endpoints) {
    // Each IP address gets a share of the time, so one that drops packets cannot use it all.
    const Time now = Clock::now();
    const Time share = deadline == kNever ? kNever : now + (deadline - now) / untried--;
    socket = Connect(endpoint, cancellation, share);
    if (socket.ok() || cancellation.cancelled()) break;
  }
  return socket;
}

std::optional<SendCounters> ReadSendCounters(const Descriptor& socket) {
  TcpInfo info{};
  socklen_t length = sizeof info;
  int queued = 0;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length) != 0 ||
      length < sizeof info || ioctl(socket.get(), SIOCOUTQ, &queued) != 0) {
    return std::nullopt;
  }
  const bool timed = info.min_rtt_us != std::numeric_limits<uint32_t>::max();
  return SendCounters{.acknowledged = info.bytes_acked,
                      .busy = std::chrono::microseconds(info.busy_time_us),
                      .round_trip = std::chrono::microseconds(timed ? info.min_rtt_us : 0),
                      .queued = static_cast<uint64_t>(queued)};
}

}  // namespace lightship::net
