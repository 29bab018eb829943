#include "lib/protocol/common/merged_report.h"

#include <utility>

namespace lightship::protocol {

void MoveFiguresOut(v1::Report& report, v1::RankFigures& figures) {
  report.clear_figures();
  figures.add_heal_bytes(report.heal_bytes());
  figures.add_collective_bytes(report.collective_bytes());
  figures.add_compute_us(report.vote().compute_us());
  report.clear_heal_bytes();
  report.clear_collective_bytes();
  if (!report.has_vote()) return;
  v1::Vote& vote = *report.mutable_vote();
  vote.clear_compute_us();
  if (vote.has_state_hash()) {
    figures.add_state_hash(vote.state_hash());
    vote.set_state_hash(0);
  }
  for (v1::Metric& metric : *vote.mutable_metrics()) {
    figures.add_metric_values(metric.value());
    figures.add_metric_weights(metric.weight());
    metric.clear_value();
    metric.clear_weight();
  }
}

bool HasFiguresOf(const v1::Report& report, size_t ranks) {
  if (!report.has_figures()) return ranks == 1;
  const v1::RankFigures& figures = report.figures();
  const auto each_has = [&](const auto& list, size_t entries) {
    return std::cmp_equal(list.size(), ranks * entries);
  };
  const size_t metrics = report.vote().metrics_size();
  return each_has(figures.heal_bytes(), 1) && each_has(figures.collective_bytes(), 1) &&
         each_has(figures.compute_us(), 1) &&
         each_has(figures.state_hash(), report.vote().has_state_hash() ? 1 : 0) &&
         each_has(figures.metric_values(), metrics) && each_has(figures.metric_weights(), metrics);
}

}  // namespace lightship::protocol
