#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "lib/base/clock.h"

// Prometheus's text format.
namespace lightship::monitor {

struct Histogram {
  // The buckets' upper bounds in seconds, from a fast store's answer to a step of minutes.
  static constexpr std::array kBounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,  0.25,
                                         0.5,   1.0,    2.5,   5.0,  10.0,  30.0, 60.0, 300.0};

  void Observe(Duration duration);

  std::array<uint64_t, kBounds.size() + 1> counts{};  // Not cumulative.
  double sum = 0;
};

// Returns `labels` with name="value" appended.
std::string WithLabel(absl::string_view labels, absl::string_view name, absl::string_view value);

// Builds the text of a /metrics response. Samples belong to the family that was begun last.
class Exposition {
 public:
  static constexpr const char* kContentType = "text/plain; version=0.0.4; charset=utf-8";

  // Begins the family "lightship_NAME". It is a counter if the name ends in _total, or else a
  // gauge.
  void Family(absl::string_view name, absl::string_view help);
  void Sample(absl::string_view labels, double value) { Line("", labels, value); }

  // Writes a family that has one sample and no labels.
  void Single(absl::string_view name, absl::string_view help, double value);

  void HistogramFamily(absl::string_view name, absl::string_view help);
  void Sample(absl::string_view labels, const Histogram& histogram);

  const std::string& text() const { return text_; }

 private:
  void Header(absl::string_view name, absl::string_view help, absl::string_view type);
  void Line(absl::string_view suffix, absl::string_view labels, double value);

  std::string name_;
  std::string text_;
};

}  // namespace lightship::monitor
