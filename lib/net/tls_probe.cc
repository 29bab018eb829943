#include "lib/net/tls_probe.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>

#include <array>
#include <span>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lib/net/openssl.h"
#include "lib/net/tcp.h"

namespace lightship::net {
namespace {

using openssl::Owned;

constexpr Duration kProbeTimeout = std::chrono::milliseconds(500);
constexpr size_t kRecordHeaderBytes = 5;

// Feeds OpenSSL through memory, since its own socket calls could raise SIGPIPE.
class TlsHandshake {
 public:
  TlsHandshake(const Descriptor& socket, const TlsKeys& keys, const std::string& name,
               Time deadline)
      : socket_(socket), deadline_(deadline) {
    SSL_CTX* context = context_.get();
    if (keys.ca.empty()) SSL_CTX_set_default_verify_paths(context);
    for (const auto& root : openssl::Certificates(keys.ca)) {
      X509_STORE_add_cert(SSL_CTX_get_cert_store(context), root.get());
    }
    for (const auto& link : openssl::Certificates(keys.cert)) {
      if (SSL_CTX_get0_certificate(context) == nullptr) {
        SSL_CTX_use_certificate(context, link.get());
        SSL_CTX_use_PrivateKey(context, openssl::PrivateKey(keys.key).get());
      } else {
        SSL_CTX_add1_chain_cert(context, link.get());
      }
    }
    SSL_CTX_set_cert_cb(context, NoteRequest, &certificate_requested_);
    ssl_.reset(SSL_new(context));
    constexpr std::array<unsigned char, 3> kHttp2 = {2, 'h', '2'};
    SSL_set_alpn_protos(ssl_.get(), kHttp2.data(), kHttp2.size());
    SSL_set1_host(ssl_.get(), name.c_str());
    SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    SSL_set_connect_state(ssl_.get());
  }

  // True if the server went through with it, and then began to speak gRPC.
  bool Run() {
    for (char first = 0; SSL_read(ssl_.get(), &first, 1) <= 0;) {
      if (SSL_get_error(ssl_.get(), -1) != SSL_ERROR_WANT_READ || !Exchange()) return false;
    }
    return true;
  }

  bool answered() const { return answered_; }
  bool speaks_tls() const { return speaks_tls_; }
  bool certificate_requested() const { return certificate_requested_; }
  long verification() const { return SSL_get_verify_result(ssl_.get()); }

 private:
  static int NoteRequest(SSL*, void* requested) {
    *static_cast<bool*>(requested) = true;
    return 1;
  }

  // Sends what is due, and receives one record.
  bool Exchange() {
    std::vector<std::byte> bytes(BIO_ctrl_pending(SSL_get_wbio(ssl_.get())));
    BIO_read(SSL_get_wbio(ssl_.get()), bytes.data(), static_cast<int>(bytes.size()));
    if (!SendAll(socket_, bytes, never_, deadline_).ok()) return false;
    bytes.resize(kRecordHeaderBytes);
    if (!ReceiveAll(socket_, bytes, never_, deadline_).ok()) return false;
    answered_ = true;
    if (bytes[1] != std::byte{SSL3_VERSION_MAJOR}) return false;
    speaks_tls_ = true;
    bytes.resize(kRecordHeaderBytes +
                 (std::to_integer<size_t>(bytes[3]) << 8 | std::to_integer<size_t>(bytes[4])));
    if (!ReceiveAll(socket_, std::span(bytes).subspan(kRecordHeaderBytes), never_, deadline_)
             .ok()) {
      return false;
    }
    return BIO_write(SSL_get_rbio(ssl_.get()), bytes.data(), static_cast<int>(bytes.size())) > 0;
  }

  const Descriptor& socket_;
  Time deadline_;
  Cancellation never_;
  Owned<SSL_CTX> context_{SSL_CTX_new(TLS_client_method())};
  Owned<SSL> ssl_;
  bool answered_ = false;
  bool speaks_tls_ = false;
  bool certificate_requested_ = false;
};

std::string Fault(TlsHandshake& handshake, const TlsKeys& keys, const std::string& name,
                  Time deadline) {
  const bool accepted = handshake.Run();
  if (!keys.any()) {
    return handshake.speaks_tls() ? "it takes only TLS, and this side used plain text; set tls_ca "
                                    "to the certificate of its authority"
                                  : "";
  }
  if (!handshake.speaks_tls()) {
    return handshake.answered() ? "it does not use TLS; start it with --tls-cert, or unset tls_ca"
                                : "";
  }
  if (handshake.verification() != X509_V_OK) {
    return absl::StrCat(
        "its certificate is refused: ", X509_verify_cert_error_string(handshake.verification()),
        ". It needs a current one for ", name, ", from the authority in tls_ca");
  }
  if (accepted || !handshake.certificate_requested() || Clock::now() >= deadline) return "";
  return keys.cert.empty() ? "it asks for a client certificate; set tls_cert and tls_key"
                           : "it refuses this side's certificate, which must be current by its "
                             "clock, and come from the authority in its --tls-client-ca";
}

}  // namespace

bool MayBeTls(const std::string& grpc_error) {
  return absl::StrContains(grpc_error, "failed to connect") &&
         !absl::StrContains(grpc_error, "Connection refused");
}

absl::Status FindTlsFault(const Address& address, const TlsKeys& keys, const std::string& name) {
  if (address.is_unix()) return absl::OkStatus();
  const Time deadline = Clock::now() + kProbeTimeout;
  const absl::StatusOr<Descriptor> socket = ConnectTcp(address, Cancellation(), deadline);
  if (!socket.ok()) return absl::OkStatus();
  const absl::Cleanup clear = [] { ERR_clear_error(); };
  TlsHandshake handshake(*socket, keys, name, deadline);
  ERR_clear_error();
  const std::string fault = Fault(handshake, keys, name, deadline);
  if (fault.empty()) return absl::OkStatus();
  return absl::UnauthenticatedError(absl::StrCat(address.ToString(), ": ", fault));
}

}  // namespace lightship::net
