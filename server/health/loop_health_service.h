#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/health/health.grpc.pb.h"
#include "server/rpc/event_loop.h"
#include "server/rpc/unary_method.h"

namespace lightship::server {

// Answers grpc.health.v1.Health/Check on a server's own port, from its event loop, so that an
// answer proves that the loop is running.
//
// gRPC's default health service does not fit. It answers from its own threads with the last status
// that was set, so a leader whose loop is stuck would go on saying SERVING. It also always adds
// Watch, whose streams need no token and which none of our stream limits would cover.
class LoopHealthService {
 public:
  // `names` are the full names of the server's services, which are healthy while `serving` returns
  // true. The server as a whole is healthy whenever it answers.
  LoopHealthService(std::vector<std::string> names, std::function<bool()> serving);

  // To be registered with the gRPC server, which must be running by Start.
  grpc::Service* service() { return &service_; }
  void Start(EventLoop& loop);

  // True once the gRPC server has been shut down and no call is in flight.
  bool drained() const { return check_->drained(); }

 private:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  absl::StatusOr<Response> Check(const Request& request) const;

  const std::vector<std::string> names_;
  const std::function<bool()> serving_;
  grpc::health::v1::Health::AsyncService service_;
  std::optional<UnaryMethod<Request, Response>> check_;
};

}  // namespace lightship::server
