#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>

#include "server/monitor/job_history.h"

namespace lightship::server {

// What the page draws for one of Series::kWindows. Times are in seconds before `now`.
//
//   {"window": 60, "width": 0.25, "names": ["loss"],
//    "buckets": [[AGE, COMMITS, ABORTS, MEAN_STEP, LONGEST_STEP, METRIC...], ...],
//    "rows": [["a", [[AGE, "contributing"], ...]], ...]}
//
// A figure that is unknown is null. One that is not finite becomes null when it is serialised.
nlohmann::json TimelineJson(const monitor::JobHistory& job, size_t window, Time now);

}  // namespace lightship::server
