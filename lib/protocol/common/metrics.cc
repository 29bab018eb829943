#include "lib/protocol/common/metrics.h"

#include <cmath>
#include <utility>

#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

double Combine(const v1::Metric& total, double b, double weight) {
  const double a = total.value();
  switch (total.op()) {
    case v1::Metric::OP_MAX:
      return a > b || std::isnan(a) ? a : b;
    case v1::Metric::OP_MIN:
      return a < b || std::isnan(a) ? a : b;
    case v1::Metric::OP_AVERAGE:
      // A value of weight 0 is often NaN, so it must not enter the average. The average of equal
      // values must be exactly that value.
      if (weight == 0 || a == b) return a;
      if (total.weight() == 0) return b;
      return (a * total.weight() + b * weight) / (total.weight() + weight);
    default:
      return a + b;
  }
}

}  // namespace

bool MetricSet::Add(const v1::Metric& metric, double value, double weight) {
  const auto found = metrics_.find(metric.name());
  if (found == metrics_.end()) {
    if (std::cmp_greater_equal(metrics_.size(), kMaxMetrics)) return false;
    v1::Metric& first = metrics_.emplace(metric.name(), metric).first->second;
    first.set_value(value);
    first.set_weight(weight);
    return true;
  }
  v1::Metric& total = found->second;
  if (total.op() != metric.op() || !std::isfinite(total.weight() + weight)) return false;
  total.set_value(Combine(total, value, weight));
  total.set_weight(total.weight() + weight);
  return true;
}

std::vector<v1::Metric> MetricSet::Result() const {
  std::vector<v1::Metric> result;
  result.reserve(metrics_.size());
  for (const auto& [name, metric] : metrics_) result.push_back(metric);
  return result;
}

}  // namespace lightship::protocol
