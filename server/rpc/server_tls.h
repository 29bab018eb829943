#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "lib/net/credentials.h"

namespace grpc {
class ServerCredentials;
}

namespace lightship::server {

// Plain text if there are no files. Otherwise they must be usable now, and are read again, at most
// once a second, when a client connects. Unusable ones are then logged, and the last good ones
// stay. The result must outlive the server that uses it.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerTls(const net::TlsFiles& files);

}  // namespace lightship::server
