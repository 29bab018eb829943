#include "server/dashboard/dashboard.h"

#include <google/protobuf/util/json_util.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/validate.h"
#include "server/dashboard/timeline_json.h"
#include "server/monitor/json.h"
#include "server/monitor/lighthouse_metrics.h"

namespace lightship::server {
namespace {

constexpr uint32_t kEventsShown = 200;

constexpr std::pair<const char*, const char*> kAssets[] = {
#include "dashboard_assets.inc"
};

std::optional<HttpResponse> FindAsset(const std::string& path) {
  for (const auto& [name, text] : kAssets) {
    if ((path == "/" ? "/index.html" : path) != name) continue;
    const char* type = absl::EndsWith(name, ".js")    ? "javascript"
                       : absl::EndsWith(name, ".css") ? "css"
                                                      : "html";
    return HttpResponse{absl::StrCat("text/", type, "; charset=utf-8"), text};
  }
  return std::nullopt;
}

HttpResponse JsonResponse(const nlohmann::json& body) {
  return {"application/json", monitor::DumpJson(body)};
}

// Protobuf's JSON for `message`, as a value that can be nested in another.
nlohmann::json MessageJson(const google::protobuf::Message& message) {
  nlohmann::json value =
      nlohmann::json::parse(monitor::ToJson(message), /*cb=*/nullptr, /*allow_exceptions=*/false);
  INVARIANT(!value.is_discarded());
  return value;
}

// All that the page shows. Turning messages into JSON is slow, so it is done outside the lock.
struct View {
  v1::GetStatusResponse status;
  v1::ListEventsResponse events;
  std::optional<v1::JobStatus> job;
  nlohmann::json timeline;
};

// The job to show if the request names none: a stalled one, or else one that is training.
protocol::JobId MostUrgent(const v1::GetStatusResponse& status) {
  for (const auto state : {v1::JobStatus::STATE_STALLED, v1::JobStatus::STATE_TRAINING}) {
    for (const v1::JobStatus& job : status.jobs()) {
      if (job.state() == state) return {job.job(), job.run_id()};
    }
  }
  if (status.jobs().empty()) return {};
  return {status.jobs(0).job(), status.jobs(0).run_id()};
}

absl::StatusOr<View> Collect(const monitor::History& history, const monitor::Scope& scope,
                             protocol::JobId id, size_t window, bool routine) {
  View view;
  ASSIGN_OR_RETURN(view.status, history.Status({}, scope));
  for (v1::JobStatus& job : *view.status.mutable_jobs()) job.clear_replicas();
  if (id.job.empty()) id = MostUrgent(view.status);
  v1::ListEventsRequest events;
  events.set_job(id.job);
  events.set_limit(kEventsShown);
  events.set_skip_routine(!routine);
  // This refuses a job outside the scope.
  ASSIGN_OR_RETURN(view.events, history.Events(events, scope));
  if (const monitor::JobHistory* job = history.Find(id)) {
    view.job = job->Status(/*with_replicas=*/true);
    view.timeline = TimelineJson(*job, window, Clock::now());
  }
  return view;
}

absl::StatusOr<HttpResponse> ServeView(const monitor::Monitor& monitor, const monitor::Scope& scope,
                                       const HttpRequest& request) {
  size_t window = 0;
  const std::string asked = request.Parameter("window");
  if (!asked.empty() &&
      (!absl::SimpleAtoi(asked, &window) || window >= monitor::Series::kWindows.size())) {
    return absl::InvalidArgumentError("window must be 0, 1 or 2");
  }
  const protocol::JobId id = {request.Parameter("job"), request.Parameter("run_id")};
  if (!id.job.empty()) RETURN_IF_ERROR(protocol::ValidateName("job", id.job));
  const bool routine = request.Parameter("routine") == "true";
  absl::StatusOr<View> view = monitor.Read([&](const monitor::History& history) {
    return Collect(history, scope, id, window, routine);
  });
  RETURN_IF_ERROR(view.status());
  return JsonResponse({{"status", MessageJson(view->status)},
                       {"events", MessageJson(view->events)},
                       {"job", view->job ? MessageJson(*view->job) : nlohmann::json()},
                       {"timeline", std::move(view->timeline)}});
}

absl::StatusOr<HttpResponse> ServeAction(const Dashboard& dashboard, Dashboard::Action action,
                                         const HttpRequest& request) {
  v1::Selector selector;
  if (!google::protobuf::util::JsonStringToMessage(request.body, &selector).ok()) {
    return absl::InvalidArgumentError(R"(the body must be like {"job": "llm", "replica": "a"})");
  }
  ASSIGN_OR_RETURN(const Dashboard::Targets targets,
                   dashboard.act(request.BearerToken(), action, selector));
  if (targets.empty()) return absl::NotFoundError("there is no such live replica");
  nlohmann::json answer = {{"replicas", targets.size()}};
  for (const v1::Target& target : targets) {
    if (!target.warning().empty()) answer["warning"] = base::Printable(target.warning());
  }
  return JsonResponse(answer);
}

}  // namespace

absl::StatusOr<HttpResponse> Dashboard::operator()(const HttpRequest& request) const {
  if (request.method == "POST") {
    if (request.path == "/api/drain") return ServeAction(*this, Action::kDrain, request);
    if (request.path == "/api/evict") return ServeAction(*this, Action::kEvict, request);
  } else if (request.path == "/api/view" || request.path == "/metrics") {
    ASSIGN_OR_RETURN(const monitor::Scope scope, authorize(request.BearerToken()));
    if (request.path == "/api/view") return ServeView(monitor, scope, request);
    return HttpResponse{monitor::Exposition::kContentType,
                        monitor.Read([&](const monitor::History& history) {
                          return monitor::LighthouseMetrics(history, scope);
                        })};
  } else if (std::optional<HttpResponse> asset = FindAsset(request.path)) {
    return *std::move(asset);
  }
  return absl::NotFoundError(absl::StrCat("nothing answers ", request.method, " ",
                                          base::Quoted(request.path), "; try / or /metrics"));
}

}  // namespace lightship::server
