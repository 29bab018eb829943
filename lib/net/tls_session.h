#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "lib/net/connection.h"
#include "lib/net/openssl.h"
#include "lib/net/socket.h"

namespace lightship::net {

// One end of TLS 1.3 over a non-blocking socket, with no certificates. Both ends have the same key
// beforehand, and an ephemeral key exchange keeps recorded traffic safe if that key gets out later.
// No call blocks or raises SIGPIPE, and after one error all calls fail. For one thread at a time.
class TlsSession {
 public:
  using Role = Connection::Role;

  // AES-GCM is safe for some millions of records under one key, so a sender changes its key after
  // this many.
  static constexpr size_t kRecordsPerKey = size_t{1} << 16;

  // Does OpenSSL's slow first-time work, so that the first connection need not. Fails if this
  // machine's OpenSSL cannot do what is needed.
  static absl::Status Prepare();

  // `key` has 32 bytes, and must serve for this one connection only.
  static absl::StatusOr<std::unique_ptr<TlsSession>> Make(Role role, const std::string& key);

  // Takes the handshake as far as it can go now. Returns the events of poll to wait for before the
  // next call, or 0 once the other end has proved that it has the key.
  absl::StatusOr<short> Handshake(const Descriptor& socket);

  // As Connection's. The handshake must be complete.
  absl::StatusOr<size_t> Send(const Descriptor& socket, std::span<iovec> pieces);
  absl::StatusOr<size_t> Receive(const Descriptor& socket, std::span<iovec> pieces);

 private:
  struct Hooks;  // The functions that OpenSSL calls.

  TlsSession() = default;

  // Encrypts a batch of the pieces' bytes, from `offset` on, into `outgoing_`.
  absl::Status Seal(std::span<iovec> pieces, size_t offset);
  // Says whether the socket has taken all of `outgoing_`.
  absl::StatusOr<bool> Flush(const Descriptor& socket);
  // OK if a call of OpenSSL's that returned `result` has merely run out of bytes to read.
  absl::Status Check(int result);

  openssl::Owned<SSL> ssl_;
  openssl::Owned<SSL_SESSION> shared_key_;
  const Descriptor* socket_ = nullptr;  // What OpenSSL reads from, during a call.
  absl::Status failure_;
  std::string outgoing_;  // Records that the socket has yet to take, apart from `flushed_` bytes.
  size_t flushed_ = 0;
  size_t sealed_ = 0;   // How many of the caller's bytes are in those records.
  size_t records_ = 0;  // Sent under the present key.
};

}  // namespace lightship::net
