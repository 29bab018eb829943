#include "tests/support/probe.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "server/health/health.grpc.pb.h"
#include "tests/support/wait.h"

namespace lightship::test {

absl::StatusOr<bool> Probe(const std::string& address, const std::string& service) {
  namespace health = grpc::health::v1;
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  health::Health::Stub stub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kPatience);
  health::HealthCheckRequest request;
  request.set_service(service);
  health::HealthCheckResponse response;
  const grpc::Status status = stub.Check(&context, request, &response);
  if (status.ok()) return response.status() == health::HealthCheckResponse::SERVING;
  return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
}

}  // namespace lightship::test
