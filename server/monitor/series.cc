#include "server/monitor/series.h"

#include <algorithm>

namespace lightship::monitor {

void Series::Mean::Add(double value) {
  sum += value;
  ++count;
}

void Series::OnCommit(Time at, Duration step_time,
                      const std::vector<std::pair<std::string, double>>& metrics) {
  for (size_t window = 0; window < kWindows.size(); ++window) {
    Bucket& bucket = BucketAt(window, at);
    ++bucket.commits;
    if (step_time > Duration::zero()) {
      bucket.step_seconds.Add(InSeconds(step_time));
      bucket.longest_step_seconds = std::max(bucket.longest_step_seconds, InSeconds(step_time));
    }
    for (const auto& [name, value] : metrics) {
      const size_t index = IndexOf(name);
      if (index == kMostMetrics) continue;
      bucket.metrics.resize(names_.size());
      bucket.metrics[index].Add(value);
    }
  }
}

void Series::OnAbort(Time at) {
  for (size_t window = 0; window < kWindows.size(); ++window) ++BucketAt(window, at).aborts;
}

Series::Bucket& Series::BucketAt(size_t window, Time at) {
  std::deque<Bucket>& buckets = windows_[window];
  const Time start = at - at.time_since_epoch() % (kWindows[window] / kBuckets);
  if (buckets.empty() || buckets.back().start < start) buckets.push_back({.start = start});
  while (start - buckets.front().start >= kWindows[window]) buckets.pop_front();
  return buckets.back();
}

size_t Series::IndexOf(const std::string& name) {
  const auto found = std::ranges::find(names_, name);
  if (found != names_.end()) return found - names_.begin();
  const bool keep_place = name != "loss" && std::ranges::count(names_, "loss") == 0;
  if (names_.size() + (keep_place ? 1 : 0) >= kMostMetrics) return kMostMetrics;
  names_.push_back(name);
  return names_.size() - 1;
}

}  // namespace lightship::monitor
