#pragma once

#include <map>
#include <string>
#include <vector>

#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// Reduces metrics by name: a rank's own calls, and then the votes of all ranks.
class MetricSet {
 public:
  // False, and no change, if the name has another operation or there are too many names.
  bool Add(const v1::Metric& metric) { return Add(metric, metric.value(), metric.weight()); }
  // The same, with only the name and the operation of `metric`.
  bool Add(const v1::Metric& metric, double value, double weight);

  // By name. An average has its mean and its total weight, so the result can be added again.
  std::vector<v1::Metric> Result() const;

 private:
  std::map<std::string, v1::Metric> metrics_;
};

}  // namespace lightship::protocol
