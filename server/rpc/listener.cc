#include "server/rpc/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/resolve.h"

namespace lightship::server {
namespace {

// Connections never take the last descriptors, which the store needs.
constexpr rlim_t kSpareDescriptors = 32;
constexpr int kPauseWhenFullMs = 50;
constexpr std::chrono::seconds kComplainEvery{10};

absl::Status ListenError(int error, const net::Address& address) {
  const std::string what = absl::StrCat("cannot listen on ", address.ToString(), ": ");
  switch (error) {
    case EADDRINUSE:
      return absl::AlreadyExistsError(absl::StrCat(
          what, "it is already in use; stop what is listening there, or choose another address"));
    case EADDRNOTAVAIL:
    case EAFNOSUPPORT:
      return absl::NotFoundError(absl::StrCat(
          what, "this machine has no such address; use one of its own, such as 127.0.0.1"));
    default:
      return absl::UnavailableError(absl::StrCat(what, std::generic_category().message(error)));
  }
}

net::Descriptor NewSocket(int family) {
  return net::Descriptor(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void TurnOn(int fd, int level, int option) {
  const int on = 1;
  setsockopt(fd, level, option, &on, sizeof(on));
}

absl::StatusOr<net::Descriptor> Listen(const sockaddr* where, socklen_t size,
                                       const net::Address& address) {
  net::Descriptor socket = NewSocket(where->sa_family);
  if (!socket.valid()) return ListenError(errno, address);
  if (where->sa_family != AF_UNIX) {
    // A restart need not wait for the old connections to time out.
    TurnOn(socket.get(), SOL_SOCKET, SO_REUSEADDR);
    // Accepted sockets inherit this.
    TurnOn(socket.get(), IPPROTO_TCP, TCP_NODELAY);
  }
  if (bind(socket.get(), where, size) != 0 || listen(socket.get(), SOMAXCONN) != 0) {
    return ListenError(errno, address);
  }
  return socket;
}

bool Same(const net::Endpoint& a, const net::Endpoint& b) {
  return a.length == b.length && std::memcmp(a.get(), b.get(), a.length) == 0;
}

// True for the socket file of a process that has died.
bool IsAbandoned(const sockaddr_un& where) {
  struct stat about = {};
  if (lstat(where.sun_path, &about) != 0 || !S_ISSOCK(about.st_mode)) return false;
  const net::Descriptor probe = NewSocket(AF_UNIX);
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&where), sizeof(where)) != 0 &&
         errno == ECONNREFUSED;
}

// The kernel hands out the lowest free descriptor, so a high one means that few are left.
bool FewDescriptorsLeft(int fd) {
  rlimit limit = {};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         static_cast<rlim_t>(fd) + kSpareDescriptors >= limit.rlim_cur;
}

// False if a connection had to be refused for want of descriptors or memory.
bool AcceptOne(int listening, const std::function<void(int)>& adopt) {
  const int fd = accept4(listening, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0) return errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM;
  if (FewDescriptorsLeft(fd)) {
    close(fd);
    return false;
  }
  adopt(fd);
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(
    const std::vector<net::Address>& addresses) {
  std::unique_ptr<Listener> listener(new Listener);
  RETURN_IF_ERROR(listener->stop_.status());
  for (const net::Address& address : addresses) {
    RETURN_IF_ERROR(address.is_unix() ? listener->BindUnix(address) : listener->BindTcp(address));
  }
  return listener;
}

Listener::~Listener() {
  stop_.Cancel(absl::CancelledError("no longer listening"));
  if (thread_.joinable()) thread_.join();
  for (const net::Address& address : addresses_) {
    if (address.is_unix()) unlink(address.path.c_str());
  }
}

absl::Status Listener::BindTcp(const net::Address& address) {
  const absl::StatusOr<std::vector<net::Endpoint>> endpoints = net::Resolve(address);
  if (!endpoints.ok()) {
    return base::Annotate(endpoints.status(), "cannot listen on " + address.ToString());
  }
  absl::Status missing;
  const size_t bound_before = sockets_.size();
  for (auto endpoint = endpoints->begin(); endpoint != endpoints->end(); ++endpoint) {
    // A hosts file may list the same IP address twice.
    if (std::any_of(endpoints->begin(), endpoint, std::bind_front(Same, *endpoint))) continue;
    absl::StatusOr<net::Descriptor> socket = Listen(endpoint->get(), endpoint->length, address);
    // "localhost" often names ::1 on a machine with no IPv6.
    if (absl::IsNotFound(socket.status())) {
      missing = socket.status();
      continue;
    }
    RETURN_IF_ERROR(socket.status());
    ASSIGN_OR_RETURN(net::Address bound, net::LocalAddress(*socket));
    addresses_.push_back(std::move(bound));
    sockets_.push_back(*std::move(socket));
    // With port 0, each further IP address would get a different port.
    if (address.port == 0) break;
  }
  return sockets_.size() > bound_before ? absl::OkStatus() : missing;
}

absl::Status Listener::BindUnix(net::Address address) {
  std::error_code error;
  address.path = std::filesystem::absolute(address.path, error);
  if (error) return ListenError(error.value(), address);
  sockaddr_un where = {.sun_family = AF_UNIX};
  if (address.path.size() >= sizeof(where.sun_path)) return ListenError(ENAMETOOLONG, address);
  address.path.copy(where.sun_path, address.path.size());
  if (IsAbandoned(where)) unlink(where.sun_path);
  ASSIGN_OR_RETURN(net::Descriptor socket,
                   Listen(reinterpret_cast<sockaddr*>(&where), sizeof(where), address));
  sockets_.push_back(std::move(socket));
  addresses_.push_back(std::move(address));
  return absl::OkStatus();
}

void Listener::Accept(std::function<void(int)> adopt) {
  thread_ = std::thread([this, adopt = std::move(adopt)] { Run(adopt); });
}

void Listener::Run(const std::function<void(int)>& adopt) {
  std::vector<pollfd> watched = {{.fd = stop_.fd(), .events = POLLIN}};
  for (const net::Descriptor& socket : sockets_) {
    watched.push_back({.fd = socket.get(), .events = POLLIN});
  }
  Time next_complaint = Clock::now();
  while (!stop_.cancelled()) {
    if (poll(watched.data(), watched.size(), -1) <= 0) continue;
    for (size_t i = 1; i < watched.size(); ++i) {
      if (watched[i].revents == 0 || AcceptOne(watched[i].fd, adopt)) continue;
      if (Clock::now() >= next_complaint) {
        base::Log(base::LogLevel::kWarning,
                  "refusing connections: too many open files; raise the limit (ulimit -n)");
        next_complaint = Clock::now() + kComplainEvery;
      }
      poll(watched.data(), 1, kPauseWhenFullMs);
    }
  }
}

}  // namespace lightship::server
