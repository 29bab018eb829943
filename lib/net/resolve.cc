#include "lib/net/resolve.h"

#include <netdb.h>
#include <poll.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <future>
#include <memory>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/advertise.h"

namespace lightship::net {
namespace {

using Endpoints = absl::StatusOr<std::vector<Endpoint>>;

Endpoints LookUp(const Address& address, int flags) {
  if (address.is_unix()) {
    return absl::InvalidArgumentError("ranks reach each other by TCP; give a host and a port");
  }
  const addrinfo hints = {.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int code = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found); code != 0) {
    const int error = errno;
    const std::string action = "cannot resolve " + base::Quoted(address.host);
    if (code == EAI_SYSTEM) return SystemError(action, error);
    return absl::UnavailableError(absl::StrCat(action, ": ", gai_strerror(code)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Endpoint& endpoint = endpoints.emplace_back();
    endpoint.length = entry->ai_addrlen;
    std::memcpy(&endpoint.storage, entry->ai_addr, entry->ai_addrlen);
  }
  return endpoints;
}

// Connecting a datagram socket picks a route and sends nothing.
absl::StatusOr<Address> SourceFor(const Endpoint& target) {
  const Descriptor probe(socket(target.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe.valid() || connect(probe.get(), target.get(), target.length) != 0) {
    return SystemError("cannot find a route", errno);
  }
  return LocalAddress(probe);
}

}  // namespace

Endpoints Resolve(const Address& address) { return LookUp(address, 0); }

Endpoints Resolve(const Address& address, const Cancellation& cancellation, Time deadline) {
  if (Endpoints numeric = LookUp(address, AI_NUMERICHOST); numeric.ok()) return numeric;
  // getaddrinfo cannot be interrupted, so it gets a thread that can be left behind.
  ASSIGN_OR_RETURN(Descriptor event, MakeEvent());
  const auto done = std::make_shared<const Descriptor>(std::move(event));
  std::promise<Endpoints> promise;
  std::future<Endpoints> result = promise.get_future();
  try {
    std::thread([address, done, promise = std::move(promise)]() mutable {
      promise.set_value(Resolve(address));
      Signal(*done);
    }).detach();
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
  RETURN_IF_ERROR(WaitFor(*done, POLLIN, cancellation, deadline));
  return result.get();
}

absl::StatusOr<Address> LocalAddress(const Descriptor& socket) {
  Endpoint local;
  if (getsockname(socket.get(), reinterpret_cast<sockaddr*>(&local.storage), &local.length) != 0) {
    return SystemError("cannot read a socket's address", errno);
  }
  return ToAddress(local);
}

absl::StatusOr<Address> ToAddress(const Endpoint& endpoint) {
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> port = {};
  const int code = getnameinfo(endpoint.get(), endpoint.length, host.data(), host.size(),
                               port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  if (code != 0) return absl::UnavailableError(gai_strerror(code));
  return Address{.host = host.data(), .port = static_cast<uint16_t>(std::stoi(port.data()))};
}

absl::StatusOr<std::string> LocalHostFor(const Address& target) {
  if (target.is_unix()) return "127.0.0.1";
  // A server that is called by this machine's name has clients on other machines too.
  ASSIGN_OR_RETURN(const std::vector<Endpoint> endpoints,
                   Resolve({.host = ReachableHost(target.host), .port = target.port}));
  absl::StatusOr<Address> source;
  for (const Endpoint& endpoint : endpoints) {
    source = SourceFor(endpoint);
    if (source.ok()) return source->host;
  }
  return base::Annotate(source.status(), target.ToString());
}

}  // namespace lightship::net
