#include "server/monitor/exposition.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace lightship::monitor {
namespace {

std::string SampleValue(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
  return absl::StrFormat("%.15g", value);
}

}  // namespace

void Histogram::Observe(Duration duration) {
  const double seconds = InSeconds(duration);
  ++counts[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()];
  sum += seconds;
}

std::string WithLabel(absl::string_view labels, absl::string_view name, absl::string_view value) {
  return absl::StrCat(labels, labels.empty() ? "" : ",", name, "=\"",
                      absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}),
                      "\"");
}

void Exposition::Family(absl::string_view name, absl::string_view help) {
  Header(name, help, absl::EndsWith(name, "_total") ? "counter" : "gauge");
}

void Exposition::Single(absl::string_view name, absl::string_view help, double value) {
  Family(name, help);
  Sample("", value);
}

void Exposition::HistogramFamily(absl::string_view name, absl::string_view help) {
  Header(name, help, "histogram");
}

void Exposition::Sample(absl::string_view labels, const Histogram& histogram) {
  double count = 0;
  for (size_t i = 0; i < histogram.counts.size(); ++i) {
    count += static_cast<double>(histogram.counts[i]);
    const double bound = i < Histogram::kBounds.size() ? Histogram::kBounds[i] : HUGE_VAL;
    Line("_bucket", WithLabel(labels, "le", SampleValue(bound)), count);
  }
  Line("_sum", labels, histogram.sum);
  Line("_count", labels, count);
}

void Exposition::Header(absl::string_view name, absl::string_view help, absl::string_view type) {
  name_ = absl::StrCat("lightship_", name);
  absl::StrAppend(&text_, "# HELP ", name_, " ", help, "\n# TYPE ", name_, " ", type, "\n");
}

void Exposition::Line(absl::string_view suffix, absl::string_view labels, double value) {
  absl::StrAppend(&text_, name_, suffix);
  if (!labels.empty()) absl::StrAppend(&text_, "{", labels, "}");
  absl::StrAppend(&text_, " ", SampleValue(value), "\n");
}

}  // namespace lightship::monitor
