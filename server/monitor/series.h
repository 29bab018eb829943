#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "lib/base/clock.h"

namespace lightship::monitor {

// A job's commits, aborts, step times and recorded metrics over time, for charts. Its size depends
// neither on the job's age nor on its speed: each window has a fixed number of buckets.
class Series {
 public:
  static constexpr std::array<Duration, 3> kWindows = {
      std::chrono::minutes(1), std::chrono::minutes(15), std::chrono::hours(6)};
  static constexpr int kBuckets = 240;
  // Only the first metrics to be recorded are charted. One of these places is kept for "loss".
  static constexpr size_t kMostMetrics = 8;

  struct Mean {
    void Add(double value);

    double sum = 0;
    uint32_t count = 0;
  };

  struct Bucket {
    Time start;
    uint32_t commits = 0;
    uint32_t aborts = 0;
    Mean step_seconds;
    double longest_step_seconds = 0;
    std::vector<Mean> metrics;  // In the order of names(). May be shorter.
  };

  // `step_time` is 0 if it is not known.
  void OnCommit(Time at, Duration step_time,
                const std::vector<std::pair<std::string, double>>& metrics);
  void OnAbort(Time at);

  // A window's buckets, oldest first. Buckets in which nothing happened are left out.
  const std::deque<Bucket>& buckets(size_t window) const { return windows_.at(window); }
  const std::vector<std::string>& names() const { return names_; }

 private:
  Bucket& BucketAt(size_t window, Time at);
  // The index of `name`, which is added if it is new. kMostMetrics if there is no room.
  size_t IndexOf(const std::string& name);

  std::array<std::deque<Bucket>, kWindows.size()> windows_;
  std::vector<std::string> names_;
};

}  // namespace lightship::monitor
