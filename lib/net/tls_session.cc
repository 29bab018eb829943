#include "lib/net/tls_session.h"

#include <openssl/err.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/net/wire.h"

namespace lightship::net {
namespace {

constexpr size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// About this much goes through the socket in one system call.
constexpr size_t kBatchBytes = 4 * kRecordBytes;

constexpr const char* kSuiteName = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kSuiteNumber = {0x13, 0x01};
// TLS wants a name for the key. The hello has already said which one it is.
constexpr absl::string_view kKeyName = "lightship";

std::string OpenSslReason() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "no reason given";
}

absl::Status CannotSetUp() {
  return absl::FailedPreconditionError(
      absl::StrCat("OpenSSL cannot set up TLS 1.3 with ", kSuiteName, " (", OpenSslReason(),
                   "); check this machine's OpenSSL and its configuration"));
}

}  // namespace

struct TlsSession::Hooks {
  static TlsSession& Of(BIO* bio) { return *static_cast<TlsSession*>(BIO_get_data(bio)); }

  static int Write(BIO* bio, const char* bytes, size_t count, size_t* written) {
    try {
      Of(bio).outgoing_.append(bytes, count);
    } catch (const std::bad_alloc&) {
      return 0;
    }
    *written = count;
    return 1;
  }

  static int Read(BIO* bio, char* bytes, size_t count, size_t* read) {
    TlsSession& self = Of(bio);
    const absl::StatusOr<size_t> got =
        ReceiveSome(*self.socket_, std::as_writable_bytes(std::span(bytes, count)));
    self.failure_.Update(got.status());
    *read = got.value_or(0);
    BIO_clear_retry_flags(bio);
    if (got.ok() && *got == 0) BIO_set_retry_read(bio);
    return *read > 0 ? 1 : 0;
  }

  // NOLINTNEXTLINE(google-runtime-int)
  static long Control(BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1 : 0; }

  static int FindKey(SSL* ssl, const unsigned char*, size_t, SSL_SESSION** key) {
    *key = Of(SSL_get_rbio(ssl)).shared_key_.get();
    return SSL_SESSION_up_ref(*key);
  }

  static int OfferKey(SSL* ssl, const EVP_MD*, const unsigned char** name, size_t* name_bytes,
                      SSL_SESSION** key) {
    *name = reinterpret_cast<const unsigned char*>(kKeyName.data());
    *name_bytes = kKeyName.size();
    return FindKey(ssl, *name, *name_bytes, key);
  }

  // These two are made once and never freed. They are null if OpenSSL fails.
  static const BIO_METHOD* Method() {
    static const BIO_METHOD* const kMethod = [] {
      BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "lightship");
      if (method == nullptr) return method;
      BIO_meth_set_write_ex(method, Write);
      BIO_meth_set_read_ex(method, Read);
      BIO_meth_set_ctrl(method, Control);
      return method;
    }();
    return kMethod;
  }

  static SSL_CTX* Context() {
    static SSL_CTX* const kContext = []() -> SSL_CTX* {
      // A program may exit while a collective runs, and OpenSSL must not free itself under that.
      OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
      openssl::Owned<SSL_CTX> owned(SSL_CTX_new(TLS_method()));
      SSL_CTX* context = owned.get();
      if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
          SSL_CTX_set_ciphersuites(context, kSuiteName) != 1) {
        return nullptr;
      }
      SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
      SSL_CTX_set_num_tickets(context, 0);
      SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
      SSL_CTX_set_psk_use_session_callback(context, OfferKey);
      SSL_CTX_set_psk_find_session_callback(context, FindKey);
      SSL_CTX_set_read_ahead(context, 1);
      SSL_CTX_set_default_read_buffer_len(context, kBatchBytes + kRecordBytes);
      return owned.release();
    }();
    return kContext;
  }
};

absl::Status TlsSession::Prepare() {
  ASSIGN_OR_RETURN(const auto session, Make(Role::kInitiator, std::string(32, '\0')));
  // This has no socket. It writes its first message, which takes a key pair, and fails to read.
  const Descriptor none;
  session->socket_ = &none;
  SSL_do_handshake(session->ssl_.get());
  if (session->outgoing_.empty() || session->failure_.ok()) return CannotSetUp();
  ERR_clear_error();
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<TlsSession>> TlsSession::Make(Role role, const std::string& key) {
  if (Hooks::Context() == nullptr || Hooks::Method() == nullptr) return CannotSetUp();
  std::unique_ptr<TlsSession> session(new TlsSession);
  session->ssl_.reset(SSL_new(Hooks::Context()));
  session->shared_key_.reset(SSL_SESSION_new());
  openssl::Owned<BIO> bio(BIO_new(Hooks::Method()));
  SSL* ssl = session->ssl_.get();
  SSL_SESSION* shared = session->shared_key_.get();
  if (ssl == nullptr || shared == nullptr || bio == nullptr) return CannotSetUp();
  const SSL_CIPHER* suite = SSL_CIPHER_find(ssl, kSuiteNumber.data());
  const auto* key_bytes = reinterpret_cast<const unsigned char*>(key.data());
  if (suite == nullptr || SSL_SESSION_set1_master_key(shared, key_bytes, key.size()) != 1 ||
      SSL_SESSION_set_cipher(shared, suite) != 1 ||
      SSL_SESSION_set_protocol_version(shared, TLS1_3_VERSION) != 1) {
    return CannotSetUp();
  }
  BIO_set_data(bio.get(), session.get());
  BIO_set_init(bio.get(), 1);
  BIO* both_ways = bio.release();
  SSL_set_bio(ssl, both_ways, both_ways);
  if (role == Role::kAcceptor) {
    SSL_set_accept_state(ssl);
  } else {
    // No authority is trusted, so an acceptor that shows a certificate in place of the key fails.
    SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(ssl);
  }
  return session;
}

absl::StatusOr<short> TlsSession::Handshake(const Descriptor& socket) {
  RETURN_IF_ERROR(failure_);
  socket_ = &socket;
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  if (result != 1) RETURN_IF_ERROR(Check(result));
  if (result == 1 && SSL_session_reused(ssl_.get()) != 1) {
    return failure_ = absl::UnavailableError("it has not used the epoch's secret for TLS");
  }
  ASSIGN_OR_RETURN(const bool flushed, Flush(socket));
  return static_cast<short>(!flushed ? POLLOUT : result == 1 ? 0 : POLLIN);
}

// Bytes count as sent only once the socket has their records, since nobody would send them later.
absl::StatusOr<size_t> TlsSession::Send(const Descriptor& socket, std::span<iovec> pieces) {
  RETURN_IF_ERROR(failure_);
  socket_ = &socket;
  for (size_t sent = 0;; sent += std::exchange(sealed_, 0)) {
    if (sealed_ == 0) RETURN_IF_ERROR(Seal(pieces, sent));
    if (sealed_ == 0) return sent;
    ASSIGN_OR_RETURN(const bool flushed, Flush(socket));
    if (!flushed) return sent;
  }
}

absl::Status TlsSession::Seal(std::span<iovec> pieces, size_t offset) {
  ERR_clear_error();
  for (const iovec& piece : pieces) {
    while (offset < piece.iov_len) {
      if (sealed_ >= kBatchBytes) return absl::OkStatus();
      if (records_++ == kRecordsPerKey) {
        records_ = 1;
        if (SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1) return Check(0);
      }
      size_t written = 0;
      const int result = SSL_write_ex(ssl_.get(), static_cast<const char*>(piece.iov_base) + offset,
                                      std::min(piece.iov_len - offset, kRecordBytes), &written);
      if (result != 1) return Check(result);
      offset += written;
      sealed_ += written;
    }
    offset -= piece.iov_len;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> TlsSession::Flush(const Descriptor& socket) {
  if (outgoing_.empty()) return true;
  const absl::StatusOr<size_t> sent = SendSome(socket, BytesOf(outgoing_).subspan(flushed_));
  if (!sent.ok()) return failure_ = sent.status();
  flushed_ += *sent;
  if (flushed_ < outgoing_.size()) return false;
  outgoing_.clear();
  flushed_ = 0;
  return true;
}

// Like a socket, this hands out the good bytes before it reports what has gone wrong after them.
absl::StatusOr<size_t> TlsSession::Receive(const Descriptor& socket, std::span<iovec> pieces) {
  RETURN_IF_ERROR(failure_);
  socket_ = &socket;
  ERR_clear_error();
  size_t total = 0;
  for (const iovec& piece : pieces) {
    for (size_t filled = 0, got = 0; filled < piece.iov_len; filled += got, total += got) {
      const int result = SSL_read_ex(ssl_.get(), static_cast<char*>(piece.iov_base) + filled,
                                     piece.iov_len - filled, &got);
      if (result == 1) continue;
      // After a short result the caller waits on the socket, which tells of its own end but not of
      // a damaged record.
      const bool socket_failed = !failure_.ok();
      if (Check(result).ok() || (socket_failed && total > 0)) return total;
      return failure_;
    }
  }
  return total;
}

absl::Status TlsSession::Check(int result) {
  if (failure_.ok() && SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ) {
    failure_ = absl::UnavailableError(absl::StrCat(
        "TLS failed (", OpenSslReason(), "); check whether something changes bytes on the way"));
  }
  ERR_clear_error();
  return failure_;
}

}  // namespace lightship::net
