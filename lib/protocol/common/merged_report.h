#pragma once

#include <cstddef>
#include <cstdint>

#include "lightship/v1/session.pb.h"

// The ranks of a replica usually report the same, apart from a few numbers. A sidecar sends that
// once, with those numbers side by side. A rank's `place` is its position among them.
namespace lightship::protocol {

// Moves the rank's own numbers out of `report`. Two reports can be merged if what remains is equal.
void MoveFiguresOut(v1::Report& report, v1::RankFigures& figures);

// Whether `report` has the figures of just that many ranks, or is one rank's plain report.
bool HasFiguresOf(const v1::Report& report, size_t ranks);

// One rank's numbers in a report that may be merged. The report must have passed HasFiguresOf, and
// must outlive this.
class OwnFigures {
 public:
  OwnFigures(const v1::Report& report, uint32_t place)
      : report_(report), place_(static_cast<int>(place)) {}

  uint64_t heal_bytes() const { return merged() ? all().heal_bytes(place_) : report_.heal_bytes(); }
  uint64_t collective_bytes() const {
    return merged() ? all().collective_bytes(place_) : report_.collective_bytes();
  }
  uint64_t compute_us() const { return merged() ? all().compute_us(place_) : vote().compute_us(); }
  // The vote must have one.
  uint64_t state_hash() const { return merged() ? all().state_hash(place_) : vote().state_hash(); }
  // `metric` is an index into the vote's metrics.
  double value(int metric) const {
    return merged() ? all().metric_values(At(metric)) : vote().metrics(metric).value();
  }
  double weight(int metric) const {
    return merged() ? all().metric_weights(At(metric)) : vote().metrics(metric).weight();
  }

 private:
  bool merged() const { return report_.has_figures(); }
  const v1::RankFigures& all() const { return report_.figures(); }
  const v1::Vote& vote() const { return report_.vote(); }
  int At(int metric) const { return place_ * vote().metrics_size() + metric; }

  const v1::Report& report_;
  int place_;
};

}  // namespace lightship::protocol
