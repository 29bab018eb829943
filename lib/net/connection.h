#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "lib/net/handshake.h"
#include "lib/net/socket.h"

namespace lightship::net {

class TlsSession;

// A data connection between two ranks, in the clear or under TLS. For one thread at a time.
class Connection {
 public:
  enum class Role : uint8_t { kInitiator, kAcceptor };

  // Takes over a socket on which `hello` has been admitted under `key`. Call Handshake next.
  static absl::StatusOr<Connection> Make(Descriptor socket, Role role, const Hello& hello,
                                         const ConnectionKey& key);

  Connection();
  Connection(Connection&& other) noexcept;
  Connection& operator=(Connection&& other) noexcept;
  ~Connection();

  bool valid() const { return socket_.valid(); }

  // For poll. Wait on it only after Send or Receive has moved fewer bytes than it was asked to:
  // until then TLS may hold bytes that the socket no longer shows.
  const Descriptor& socket() const { return socket_; }

  // As TlsSession's, and 0 in the clear. ConnectToPeer and the data port see to this.
  absl::StatusOr<short> Handshake() const;

  // Each moves what it can without blocking, which may be nothing, and says how much that was. They
  // return Unavailable if the connection broke or its bytes were changed, and raise no SIGPIPE.
  // What Send leaves over may be encrypted already, so its next call must begin with all of that.
  absl::StatusOr<size_t> Send(std::span<iovec> pieces) const;
  absl::StatusOr<size_t> Receive(std::span<iovec> pieces) const;

 private:
  Descriptor socket_;
  std::unique_ptr<TlsSession> tls_;  // Null in the clear.
};

// As those for a socket.
absl::StatusOr<size_t> SendSome(const Connection& connection, std::span<const std::byte> bytes);
absl::StatusOr<size_t> ReceiveSome(const Connection& connection, std::span<std::byte> bytes);
absl::Status SendAll(const Connection& connection, std::span<const std::byte> bytes,
                     const Cancellation& cancellation, Time deadline = kNever);
absl::Status ReceiveAll(const Connection& connection, std::span<std::byte> bytes,
                        const Cancellation& cancellation, Time deadline = kNever);

}  // namespace lightship::net
