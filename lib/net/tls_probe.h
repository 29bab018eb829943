#pragma once

#include <string>

#include "absl/status/status.h"
#include "lib/net/address.h"
#include "lib/net/credentials.h"

namespace lightship::net {

// Whether this error of gRPC's could come from TLS. It cannot if no connection was made at all.
bool MayBeTls(const std::string& grpc_error);

// gRPC says only that a connection failed. This makes one TLS handshake of its own, for up to half
// a second, and returns Unauthenticated with the cause and the remedy if that shows a disagreement
// about TLS. Otherwise it returns OK. `name` is what the server's certificate must be for.
absl::Status FindTlsFault(const Address& address, const TlsKeys& keys, const std::string& name);

}  // namespace lightship::net
