#include "lib/net/connection.h"

#include <poll.h>

#include <optional>
#include <string>
#include <utility>

#include "lib/base/status_macros.h"
#include "lib/net/tls_session.h"

namespace lightship::net {

absl::StatusOr<Connection> Connection::Make(Descriptor socket, Role role, const Hello& hello,
                                            const ConnectionKey& key) {
  Connection connection;
  connection.socket_ = std::move(socket);
  if (!key.encrypt) return connection;
  const std::optional<std::string> tls_key = TlsKey(hello, key.secret);
  if (!tls_key) return absl::UnavailableError("OpenSSL cannot derive the connection's key");
  ASSIGN_OR_RETURN(connection.tls_, TlsSession::Make(role, *tls_key));
  return connection;
}

Connection::Connection() = default;
Connection::Connection(Connection&& other) noexcept = default;
Connection& Connection::operator=(Connection&& other) noexcept = default;
Connection::~Connection() = default;

absl::StatusOr<short> Connection::Handshake() const {
  return tls_ != nullptr ? tls_->Handshake(socket_) : short{0};
}

absl::StatusOr<size_t> Connection::Send(std::span<iovec> pieces) const {
  return tls_ != nullptr ? tls_->Send(socket_, pieces) : SendPieces(socket_, pieces);
}

absl::StatusOr<size_t> Connection::Receive(std::span<iovec> pieces) const {
  return tls_ != nullptr ? tls_->Receive(socket_, pieces) : ReceivePieces(socket_, pieces);
}

absl::StatusOr<size_t> SendSome(const Connection& connection, std::span<const std::byte> bytes) {
  iovec piece = {const_cast<std::byte*>(bytes.data()), bytes.size()};
  return connection.Send({&piece, 1});
}

absl::StatusOr<size_t> ReceiveSome(const Connection& connection, std::span<std::byte> bytes) {
  iovec piece = {bytes.data(), bytes.size()};
  return connection.Receive({&piece, 1});
}

absl::Status SendAll(const Connection& connection, std::span<const std::byte> bytes,
                     const Cancellation& cancellation, Time deadline) {
  const auto send = [&](size_t at, size_t count) {
    return SendSome(connection, bytes.subspan(at, count));
  };
  return MoveAll(bytes.size(), send, connection.socket(), POLLOUT, cancellation, deadline);
}

absl::Status ReceiveAll(const Connection& connection, std::span<std::byte> bytes,
                        const Cancellation& cancellation, Time deadline) {
  const auto receive = [&](size_t at, size_t count) {
    return ReceiveSome(connection, bytes.subspan(at, count));
  };
  return MoveAll(bytes.size(), receive, connection.socket(), POLLIN, cancellation, deadline);
}

}  // namespace lightship::net
