#pragma once

#include <string>

#include "server/monitor/history.h"
#include "server/monitor/scope.h"

namespace lightship::monitor {

// The metrics of a lighthouse and of its jobs in `scope`, in Prometheus's text format.
// docs/monitoring.md lists them.
std::string LighthouseMetrics(const History& history, const Scope& scope);

}  // namespace lightship::monitor
