#include "server/dashboard/timeline_json.h"

#include <chrono>
#include <deque>
#include <utility>

#include "server/monitor/short_names.h"

namespace lightship::server {
namespace {

using monitor::JobHistory;
using monitor::Series;
using nlohmann::json;

json MeanOrNull(const Series::Mean& mean) {
  return mean.count == 0 ? json() : json(mean.sum / mean.count);
}

// In seconds, rounded to a millisecond to keep the response short.
double Age(Time then, Time now) {
  return InSeconds(std::chrono::round<std::chrono::milliseconds>(now - then));
}

json BucketJson(const Series::Bucket& bucket, Time now) {
  json columns = json::array(
      {Age(bucket.start, now), bucket.commits, bucket.aborts, MeanOrNull(bucket.step_seconds),
       bucket.step_seconds.count == 0 ? json() : json(bucket.longest_step_seconds)});
  for (const Series::Mean& metric : bucket.metrics) columns.push_back(MeanOrNull(metric));
  return columns;
}

json SpansJson(const std::deque<JobHistory::RoleSpan>& spans, Time start, Time now) {
  json shown = json::array();
  for (size_t i = 0; i < spans.size(); ++i) {
    if (i + 1 < spans.size() && spans[i + 1].from < start) continue;
    shown.push_back(json::array({Age(spans[i].from, now), monitor::ShortName(spans[i].role)}));
  }
  return shown;
}

}  // namespace

json TimelineJson(const JobHistory& job, size_t window, Time now) {
  const Duration length = Series::kWindows.at(window);
  json buckets = json::array();
  for (const Series::Bucket& bucket : job.series().buckets(window)) {
    if (bucket.start >= now - length) buckets.push_back(BucketJson(bucket, now));
  }
  json rows = json::array();
  for (const auto& [name, spans] : job.role_spans()) {
    rows.push_back(json::array({name, SpansJson(spans, now - length, now)}));
  }
  return {{"window", length / std::chrono::seconds(1)},
          {"width", InSeconds(length / Series::kBuckets)},
          {"names", job.series().names()},
          {"buckets", std::move(buckets)},
          {"rows", std::move(rows)}};
}

}  // namespace lightship::server
