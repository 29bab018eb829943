#pragma once

namespace lightship::server {

// Sends what gRPC and Protobuf log to our own log, unless GRPC_VERBOSITY is set. Call it once.
void RedirectLibraryLogs();

}  // namespace lightship::server
