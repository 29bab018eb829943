#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/net/credentials.h"
#include "server/rpc/event_loop.h"

namespace grpc {
class Server;
class ServerCredentials;
class Service;
namespace experimental {
class ExternalConnectionAcceptor;
}  // namespace experimental
}  // namespace grpc

namespace lightship::server {

// A gRPC server with our settings. It has no port, and serves the connections that it is given.
class RpcServer {
 public:
  // The services are asynchronous, and outlive the server. From here on, gRPC's and protobuf's own
  // messages go to our log at level debug, unless GRPC_VERBOSITY is set.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(
      const std::vector<grpc::Service*>& services, const net::TlsFiles& tls);

  // Shutdown must have returned, and the loop must have run every completion.
  ~RpcServer();

  // The server's owner must run this loop.
  EventLoop& loop() { return *loop_; }

  // Takes ownership of a connected, non-blocking socket. Thread-safe; not after Shutdown.
  void Adopt(int fd);

  // Gives clients a moment to leave, then cuts them off. The loop must be running on another
  // thread.
  void Shutdown();

 private:
  RpcServer();

  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<EventLoop> loop_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
};

}  // namespace lightship::server
