#pragma once

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/credentials.h"

namespace grpc {
class ServerCredentials;
}

namespace lightship::server {

// The last good contents of TLS files. Not thread-safe.
class RenewableKeys {
 public:
  RenewableKeys(net::TlsFiles files, net::TlsKeys keys)
      : files_(std::move(files)), keys_(std::move(keys)) {}

  // Reads the files again, at most once a second, and logs unusable ones. True if the keys changed.
  bool Renew();
  const net::TlsKeys& current() const { return keys_; }

 private:
  net::TlsFiles files_;
  net::TlsKeys keys_;
  Time next_read_;
  absl::Status last_error_;
};

// A gRPC server's credentials, which are plain text if there are no files. Otherwise the files must
// be usable now, and are checked for renewal when a client connects. The result must outlive the
// server that uses it.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerTls(const net::TlsFiles& files);

}  // namespace lightship::server
