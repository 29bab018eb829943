#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "lightship/v1/operator.pb.h"
#include "server/dashboard/http_server.h"
#include "server/monitor/monitor.h"

namespace lightship::server {

// What a lighthouse serves over HTTP: the page, the data behind it, and /metrics. The page itself
// holds no secret and is open to all. Reading touches only the monitor.
struct Dashboard {
  enum class Action : uint8_t { kDrain, kEvict };
  using Targets = google::protobuf::RepeatedPtrField<v1::Target>;

  absl::StatusOr<HttpResponse> operator()(const HttpRequest& request) const;

  const monitor::Monitor& monitor;
  // Both take the request's token, and apply the same access rules as the gRPC API.
  std::function<absl::StatusOr<monitor::Scope>(const std::string& token)> authorize;
  // Drains or evicts, and returns the replicas that it acted on.
  std::function<absl::StatusOr<Targets>(const std::string& token, Action, const v1::Selector&)> act;
};

}  // namespace lightship::server
