#include "server/rpc/server_tls.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <grpcpp/security/server_credentials.h>

#include <string>
#include <type_traits>
#include <utility>

#include "lib/base/log.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"

namespace lightship::server {
namespace {

constexpr Duration kReadTlsFilesEvery = std::chrono::seconds(1);

// Owns credentials of gRPC's C core. The base class of a newer gRPC does that itself.
template <typename Base, bool kOlderGrpc = std::is_abstract_v<Base>>
class CoreCredentials : public Base {
 public:
  explicit CoreCredentials(grpc_server_credentials* core) : Base(core) {}
};

template <typename Base>
class CoreCredentials<Base, true> : public Base {
 public:
  explicit CoreCredentials(grpc_server_credentials* core) : core_(core) {}
  ~CoreCredentials() override { grpc_server_credentials_release(core_); }

  // Never called: our tokens travel in messages, not in metadata.
  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), core_);
  }

  grpc_server_credentials* const core_;
};

// gRPC's own watcher of files serves no TLS at all while a certificate and its key do not match, as
// happens half-way through a renewal.
class RenewingTlsCredentials final : public CoreCredentials<grpc::ServerCredentials> {
 public:
  RenewingTlsCredentials(const net::TlsFiles& files, net::TlsKeys keys)
      : CoreCredentials(grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config_fetcher(
                files.ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                 : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY,
                Fetch, this))),
        keys_(files, std::move(keys)) {}

 private:
  // Called when the server starts, and before each handshake.
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* self, grpc_ssl_server_certificate_config** config) {
    auto& tls = *static_cast<RenewingTlsCredentials*>(self);
    const base::MutexLock lock(tls.mutex_);
    if (std::exchange(tls.fetched_, true) && !tls.keys_.Renew()) {
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    }
    const net::TlsKeys& keys = tls.keys_.current();
    const grpc_ssl_pem_key_cert_pair pair = {keys.key.c_str(), keys.cert.c_str()};
    // gRPC insists on an authority here, even if it is to ask for no certificate.
    const std::string& authority = keys.ca.empty() ? keys.cert : keys.ca;
    *config = grpc_ssl_server_certificate_config_create(authority.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  base::Mutex mutex_;
  RenewableKeys keys_ ABSL_GUARDED_BY(mutex_);
  bool fetched_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

bool RenewableKeys::Renew() {
  if (!files_.any() || Clock::now() < next_read_) return false;
  next_read_ = Clock::now() + kReadTlsFilesEvery;
  absl::StatusOr<net::TlsKeys> keys = net::LoadTls(files_);
  if (std::exchange(last_error_, keys.status()) != keys.status() && !keys.ok()) {
    base::Log(base::LogLevel::kWarning,
              "keeping the TLS files that were read before: ", keys.status().message());
  }
  if (!keys.ok() || (keys->ca == keys_.ca && keys->cert == keys_.cert)) return false;
  keys_ = *std::move(keys);
  base::Log(base::LogLevel::kInfo, "using the renewed TLS files");
  return true;
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerTls(const net::TlsFiles& files) {
  ASSIGN_OR_RETURN(net::TlsKeys keys, net::LoadTls(files));
  if (!keys.any()) return grpc::InsecureServerCredentials();
  return std::make_shared<RenewingTlsCredentials>(files, std::move(keys));
}

}  // namespace lightship::server
