#include "server/cli/sidecar_metrics.h"

#include <utility>

#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "server/lighthouse/access.h"
#include "server/monitor/exposition.h"

namespace lightship::cli {
namespace {

server::HttpResponse SidecarMetrics(const server::SidecarCounters& counters) {
  monitor::Exposition out;
  const auto add = [&](const char* name, const char* help, uint64_t value) {
    out.Single(name, help, static_cast<double>(value));
  };
  add("sidecar_ranks", "Local ranks that are connected.", counters.ranks);
  add("sidecar_connected", "1 while a lighthouse has answered on the present stream.",
      counters.connected ? 1 : 0);
  add("sidecar_disconnects_total", "Streams to a lighthouse that ended after it had answered.",
      counters.disconnects);
  add("sidecar_reports_total", "Votes, requests and heartbeats from local ranks.",
      counters.reports);
  add("sidecar_batches_total", "Batches of messages sent to the lighthouse.", counters.batches);
  add("sidecar_departures_total", "Local ranks that died or left.", counters.departures);
  return {monitor::Exposition::kContentType, out.text()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<server::HttpServer>> ServeSidecarMetrics(
    const SidecarFlags& flags, const server::SidecarServer& sidecar) {
  ASSIGN_OR_RETURN(auto listener, server::HttpServer::Bind(flags.http));
  if (!listener) return std::unique_ptr<server::HttpServer>();
  ASSIGN_OR_RETURN(const std::string token, net::LoadToken("", flags.http_token_file));
  if (listener->exposed() && token.empty() && flags.tls.ca.empty() && !flags.insecure) {
    return absl::FailedPreconditionError(
        "--http: anyone who can reach this address could read the metrics. Give "
        "--http-token-file or --tls-client-ca, or --insecure if the network is trusted");
  }
  server::HttpServer::Options options = {.tls = flags.tls};
  if (token.empty()) options.hosts = flags.http_hosts;
  const auto serve =
      [token,
       &sidecar](const server::HttpRequest& request) -> absl::StatusOr<server::HttpResponse> {
    if (request.path != "/metrics") return absl::NotFoundError("a sidecar serves only /metrics");
    if (!token.empty() && !server::SameSecret(request.BearerToken(), token)) {
      return absl::UnauthenticatedError("this needs the token in the sidecar's --http-token-file");
    }
    return SidecarMetrics(sidecar.counters());
  };
  ASSIGN_OR_RETURN(auto http, server::HttpServer::Start(std::move(listener), options, serve));
  base::Log(base::LogLevel::kInfo, "the metrics are at ", http->url(), "metrics");
  return http;
}

}  // namespace lightship::cli
