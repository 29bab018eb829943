#include "server/lighthouse/operator_service.h"

#include <functional>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "lib/base/status_macros.h"
#include "lib/protocol/common/validate.h"
#include "lib/protocol/lighthouse/meetings.h"
#include "lightship/v1/agent.grpc.pb.h"
#include "lightship/v1/operator.grpc.pb.h"
#include "lightship/v1/status.grpc.pb.h"
#include "server/health/standard_services.h"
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
  explicit Impl(const protocol::Lighthouse& core)
      : standard({"lightship.v1.LighthouseService", v1::OperatorService::service_full_name(),
                  v1::StatusService::service_full_name(), v1::AgentService::service_full_name()},
                 [&core] { return core.leading(); }) {}

  StandardServices standard;
  v1::OperatorService::AsyncService service;
  std::optional<UnaryMethod<v1::DrainRequest, v1::DrainResponse>> drain;
  std::optional<UnaryMethod<v1::EvictRequest, v1::EvictResponse>> evict;
  std::optional<UnaryMethod<v1::SetCordonRequest, v1::SetCordonResponse>> cordon;
  v1::StatusService::AsyncService reading;
  std::optional<UnaryMethod<v1::GetStatusRequest, v1::GetStatusResponse>> status;
  std::optional<UnaryMethod<v1::ListEventsRequest, v1::ListEventsResponse>> events;
  v1::AgentService::AsyncService agents;
  std::optional<UnaryMethod<v1::MeetRequest, v1::MeetResponse>> meet;
  protocol::Meetings meetings;
};

OperatorService::OperatorService(protocol::Lighthouse& core, monitor::Monitor& monitor,
                                 const AccessPolicy& access)
    : core_(core), monitor_(monitor), access_(access), impl_(std::make_unique<Impl>(core)) {}

OperatorService::~OperatorService() = default;

std::vector<grpc::Service*> OperatorService::services() const {
  std::vector<grpc::Service*> services = impl_->standard.services();
  services.insert(services.end(), {&impl_->service, &impl_->reading, &impl_->agents});
  return services;
}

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
  impl_->cordon.emplace(
      [this, queue = loop.queue()](auto* context, auto* request, auto* writer, void* tag) {
        impl_->service.RequestSetCordon(context, request, writer, queue, queue, tag);
      },
      [this](const grpc::ServerContext& context,
             const v1::SetCordonRequest& request) -> absl::StatusOr<v1::SetCordonResponse> {
        RETURN_IF_ERROR(access_.CheckOperator(BearerToken(context)));
        return core_.SetCordon(request, Clock::now());
      });

  const auto show = [&](auto& method, auto await, auto read) {
    method.emplace(
        [this, await, queue = loop.queue()](auto* context, auto* request, auto* writer, void* tag) {
          (impl_->reading.*await)(context, request, writer, queue, queue, tag);
        },
        [this, read](const grpc::ServerContext& context, const auto& request) {
          const absl::StatusOr<monitor::Scope> scope = access_.CheckReader(BearerToken(context));
          return monitor_.Read([&](const monitor::History& history) {
            return scope.ok() ? (history.*read)(request, *scope) : scope.status();
          });
        },
        [this](std::function<void()> task) {
          return monitor_.Post(std::move(task))
                     ? absl::OkStatus()
                     : absl::UnavailableError("too many are reading at once; try again");
        });
  };
  using Reading = v1::StatusService::AsyncService;
  show(impl_->status, &Reading::RequestGetStatus, &monitor::History::Status);
  show(impl_->events, &Reading::RequestListEvents, &monitor::History::Events);

  impl_->meet.emplace(
      [this, queue = loop.queue()](auto* context, auto* request, auto* writer, void* tag) {
        impl_->agents.RequestMeet(context, request, writer, queue, queue, tag);
      },
      [this](const grpc::ServerContext& context,
             const v1::MeetRequest& request) -> absl::StatusOr<v1::MeetResponse> {
        RETURN_IF_ERROR(protocol::Meetings::Validate(request));
        // An agent may do what its ranks may.
        v1::Hello rank;
        rank.set_job(request.job());
        rank.set_token(std::string(BearerToken(context)));
        RETURN_IF_ERROR(access_.CheckRank(rank));
        if (!core_.leading()) {
          v1::MeetResponse response;
          *response.mutable_redirect() = core_.NotLeader();
          return response;
        }
        const protocol::Meetings::Facts facts = {
            .finished = core_.HasFinished({request.job(), request.run_id()}, Clock::now()),
            .cordoned = core_.cordoned(request.node())};
        return impl_->meetings.Meet(request, facts, Clock::now());
      });
  impl_->standard.Start(loop);
}

bool OperatorService::drained() const {
  return impl_->drain->drained() && impl_->evict->drained() && impl_->cordon->drained() &&
         impl_->status->drained() && impl_->events->drained() && impl_->meet->drained() &&
         impl_->standard.drained();
}

}  // namespace lightship::server
