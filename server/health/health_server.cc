#include "server/health/health_server.h"

#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <utility>

#include "lib/base/status_macros.h"
#include "lib/net/address.h"
#include "server/health/health.grpc.pb.h"
#include "server/rpc/listener.h"

namespace lightship::server {
namespace {

namespace health = grpc::health::v1;

// Anybody may connect to this port, so its limits are tight.
constexpr int kMaxRequestBytes = 1024;
constexpr size_t kMaxBufferBytes = size_t{8} << 20;
constexpr int kMaxStreams = 4;
constexpr int kMaxConnectionMs = 10'000;

// Uses callbacks, so that a caller who never sends its request holds no thread.
class HealthService final : public health::Health::CallbackService {
 public:
  explicit HealthService(std::function<Time()> last_turn) : last_turn_(std::move(last_turn)) {}

  grpc::ServerUnaryReactor* Check(grpc::CallbackServerContext* context,
                                  const health::HealthCheckRequest* request,
                                  health::HealthCheckResponse* response) override {
    const bool turning = Clock::now() - last_turn_() < kStuckAfter;
    response->set_status(turning ? health::HealthCheckResponse::SERVING
                                 : health::HealthCheckResponse::NOT_SERVING);
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(request->service().empty()
                        ? grpc::Status::OK
                        : grpc::Status(grpc::StatusCode::NOT_FOUND, "ask with no service name"));
    return reactor;
  }

 private:
  const std::function<Time()> last_turn_;
};

void Configure(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.SetResourceQuota(grpc::ResourceQuota("health").Resize(kMaxBufferBytes));
  builder.AddChannelArgument(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET,
                             1 << GRPC_COMPRESS_NONE);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxStreams);
  for (const char* limit : {GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, GRPC_ARG_MAX_CONNECTION_AGE_MS,
                            GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS}) {
    builder.AddChannelArgument(limit, kMaxConnectionMs);
  }
}

}  // namespace

struct HealthServer::Impl {
  explicit Impl(std::function<Time()> last_turn) : service(std::move(last_turn)) {}

  HealthService service;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  std::unique_ptr<Listener> listener;
};

absl::StatusOr<std::unique_ptr<HealthServer>> HealthServer::Start(absl::string_view address,
                                                                  std::function<Time()> last_turn) {
  ASSIGN_OR_RETURN(const net::Address parsed, net::ParseAddress(address));
  auto impl = std::make_unique<Impl>(std::move(last_turn));
  ASSIGN_OR_RETURN(impl->listener, Listener::Bind({parsed}));
  grpc::ServerBuilder builder;
  Configure(builder);
  builder.RegisterService(&impl->service);
  impl->acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      grpc::InsecureServerCredentials());
  impl->server = builder.BuildAndStart();
  if (!impl->server) return absl::InternalError("gRPC did not start for health checks");
  impl->listener->Accept([acceptor = impl->acceptor.get()](int fd) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.listener_fd = connection.fd = fd;  // As in RpcServer::Adopt.
    acceptor->HandleNewConnection(&connection);
  });
  return std::unique_ptr<HealthServer>(new HealthServer(std::move(impl)));
}

HealthServer::HealthServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

HealthServer::~HealthServer() {
  impl_->listener.reset();
  impl_->server->Shutdown(std::chrono::system_clock::now());
}

std::string HealthServer::address() const {
  return impl_->listener->addresses().front().ToString();
}

}  // namespace lightship::server
