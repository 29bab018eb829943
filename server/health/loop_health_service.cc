#include "server/health/loop_health_service.h"

#include <algorithm>
#include <utility>

namespace lightship::server {

LoopHealthService::LoopHealthService(std::vector<std::string> names, std::function<bool()> serving)
    : names_(std::move(names)), serving_(std::move(serving)) {}

void LoopHealthService::Start(EventLoop& loop) {
  check_.emplace(
      [this, queue = loop.queue()](auto* context, auto* request, auto* writer, void* tag) {
        service_.RequestCheck(context, request, writer, queue, queue, tag);
      },
      [this](const grpc::ServerContext&, const Request& request) { return Check(request); });
}

absl::StatusOr<LoopHealthService::Response> LoopHealthService::Check(const Request& request) const {
  const bool whole_server = request.service().empty();
  if (!whole_server && std::ranges::count(names_, request.service()) == 0) {
    return absl::NotFoundError("this server has no such service");
  }
  Response response;
  response.set_status(whole_server || serving_() ? Response::SERVING : Response::NOT_SERVING);
  return response;
}

}  // namespace lightship::server
