#include "server/dashboard/timeline_json.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "server/monitor/words.h"

namespace lightship::server {
namespace {

using monitor::JobHistory;
using monitor::Series;

std::string Figure(double value) { return std::isfinite(value) ? absl::StrCat(value) : "null"; }
std::string Figure(const Series::Mean& mean) {
  return mean.count == 0 ? "null" : Figure(mean.sum / mean.count);
}

std::string Age(Time then, Time now) { return absl::StrFormat("%.3f", InSeconds(now - then)); }

std::string BucketJson(const Series::Bucket& bucket, Time now) {
  std::string json =
      absl::StrCat("[", Age(bucket.start, now), ",", bucket.commits, ",", bucket.aborts, ",",
                   Figure(bucket.step_seconds), ",",
                   bucket.step_seconds.count == 0 ? "null" : Figure(bucket.longest_step_seconds));
  for (const Series::Mean& metric : bucket.metrics) absl::StrAppend(&json, ",", Figure(metric));
  return json + "]";
}

std::string SpansJson(const std::deque<JobHistory::Span>& spans, Time start, Time now) {
  std::vector<std::string> shown;
  for (size_t i = 0; i < spans.size(); ++i) {
    if (i + 1 < spans.size() && spans[i + 1].from < start) continue;
    shown.push_back(
        absl::StrCat("[", Age(spans[i].from, now), ",\"", monitor::Word(spans[i].role), "\"]"));
  }
  return absl::StrCat("[", absl::StrJoin(shown, ","), "]");
}

}  // namespace

std::string TimelineJson(const JobHistory& job, size_t window, Time now) {
  const Duration length = Series::kWindows.at(window);
  std::vector<std::string> names;
  for (const std::string& name : job.series().names()) names.push_back(monitor::JsonString(name));
  std::vector<std::string> buckets;
  for (const Series::Bucket& bucket : job.series().buckets(window)) {
    if (bucket.start >= now - length) buckets.push_back(BucketJson(bucket, now));
  }
  std::vector<std::string> rows;
  for (const auto& [name, spans] : job.rows()) {
    rows.push_back(absl::StrCat("[", monitor::JsonString(name), ",",
                                SpansJson(spans, now - length, now), "]"));
  }
  return absl::StrCat(R"({"window":)", InSeconds(length), R"(,"width":)",
                      InSeconds(length / Series::kBuckets), R"(,"names":[)",
                      absl::StrJoin(names, ","), R"(],"buckets":[)", absl::StrJoin(buckets, ","),
                      R"(],"rows":[)", absl::StrJoin(rows, ","), "]}");
}

}  // namespace lightship::server
