#include "server/lighthouse/operator_service.h"

#include <optional>

#include "absl/strings/match.h"
#include "lib/base/status_macros.h"
#include "lib/protocol/validate.h"
#include "lightship/v1/operator.grpc.pb.h"
#include "server/rpc/unary_method.h"

namespace lightship::server {
namespace {

absl::string_view BearerToken(const grpc::ServerContext& context) {
  constexpr absl::string_view kScheme = "bearer ";
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end()) return "";
  const absl::string_view value(header->second.data(), header->second.size());
  return absl::StartsWithIgnoreCase(value, kScheme) ? value.substr(kScheme.size()) : value;
}

}  // namespace

struct OperatorService::Impl {
  v1::OperatorService::AsyncService service;
  std::optional<UnaryMethod<v1::DrainRequest, v1::DrainResponse>> drain;
  std::optional<UnaryMethod<v1::EvictRequest, v1::EvictResponse>> evict;
};

OperatorService::OperatorService(protocol::Lighthouse& core, const Access& access)
    : core_(core), access_(access), impl_(std::make_unique<Impl>()) {}

OperatorService::~OperatorService() = default;

grpc::Service* OperatorService::service() const { return &impl_->service; }

void OperatorService::Start(EventLoop& loop) {
  const auto serve = [&]<typename Response>(
                         auto& method, auto await,
                         Response (protocol::Lighthouse::*act)(const v1::Selector&, Time)) {
    method.emplace(
        [this, await, queue = loop.queue()](auto* context, auto* request, auto* writer, void* tag) {
          (impl_->service.*await)(context, request, writer, queue, queue, tag);
        },
        [this, act](const grpc::ServerContext& context,
                    const auto& request) -> absl::StatusOr<Response> {
          RETURN_IF_ERROR(access_.CheckOperator(BearerToken(context)));
          RETURN_IF_ERROR(protocol::Validate(request.selector()));
          return (core_.*act)(request.selector(), Clock::now());
        });
  };
  using Service = v1::OperatorService::AsyncService;
  serve(impl_->drain, &Service::RequestDrain, &protocol::Lighthouse::Drain);
  serve(impl_->evict, &Service::RequestEvict, &protocol::Lighthouse::Evict);
}

bool OperatorService::drained() const { return impl_->drain->drained() && impl_->evict->drained(); }

}  // namespace lightship::server
