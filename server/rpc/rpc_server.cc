#include "server/rpc/rpc_server.h"

#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <mutex>

#include "absl/synchronization/mutex.h"
#include "lib/base/status_macros.h"
#include "lib/protocol/common/limits.h"
#include "server/rpc/library_logs.h"
#include "server/rpc/server_tls.h"

namespace lightship::server {
namespace {

// How long a connection may take over its handshake, and how long it may have no stream.
constexpr int kHandshakeTimeoutMs = 20'000;
constexpr int kIdleConnectionMs = 60'000;

// gRPC checks a message's size only once it has all of it. This bounds what it holds until then.
constexpr size_t kMaxReadBufferBytes = size_t{1} << 30;

constexpr std::chrono::milliseconds kShutdownGrace{100};

void Configure(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(protocol::kMaxMessageBytes);
  builder.SetResourceQuota(grpc::ResourceQuota("lightship").Resize(kMaxReadBufferBytes));
  // A compressed message would be unpacked before its size is checked.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleConnectionMs);
  // Heartbeats decide who is alive. Clients may ping as they like, and are never cut off for it.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // The pings that tune the flow-control window are wasted here, since our messages are small.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
}

}  // namespace

RpcServer::RpcServer() = default;
RpcServer::~RpcServer() = default;

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const std::vector<grpc::Service*>& services, const net::TlsFiles& tls) {
  static std::once_flag redirected;
  std::call_once(redirected, RedirectLibraryLogs);
  // Debian's Abseil detects deadlocks by default, which takes time quadratic in the number of
  // connections.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  ASSIGN_OR_RETURN(const auto credentials, ServerTls(tls));
  grpc::ServerBuilder builder;
  Configure(builder);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::unique_ptr<RpcServer> server(new RpcServer);
  server->credentials_ = credentials;
  server->loop_ = std::make_unique<EventLoop>(builder.AddCompletionQueue());
  server->acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
  server->server_ = builder.BuildAndStart();
  if (!server->server_) {
    return absl::InternalError("gRPC did not start; set GRPC_VERBOSITY=debug to see why");
  }
  return server;
}

void RpcServer::Adopt(int fd) {
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
  // Newer gRPC insists on a listener's descriptor, and does nothing with it.
  connection.listener_fd = connection.fd = fd;
  acceptor_->HandleNewConnection(&connection);
}

void RpcServer::Shutdown() { server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace); }

}  // namespace lightship::server
