#include "client/src/gradients/error_feedback.h"

namespace lightship::client {

collective::Feedback* ErrorFeedback::Lend(const Attempt& attempt, const Buckets& buckets,
                                          size_t bucket) {
  // After a rollback, or steps that this rank has missed, the errors belong to other weights.
  const decltype(meant_for_) now(attempt.lineage, attempt.step);
  if (std::exchange(meant_for_, now) != now) errors_.clear();

  lent_.resize(buckets.size());
  std::vector<collective::Feedback::Range>& ranges = lent_[bucket].ranges;
  ranges.resize(buckets.members(bucket).size());
  for (auto range = ranges.begin(); const size_t position : buckets.members(bucket)) {
    const Buckets::Gradient& gradient = buckets.gradients()[position];
    std::vector<float>& errors = errors_[gradient.name];
    if (errors.size() != gradient.tensor.count()) errors.assign(gradient.tensor.count(), 0);
    range->offset = gradient.offset;
    range->before = errors;
    // Memory that was a larger gradient's would otherwise stay with this one for good.
    if (range->after.size() != errors.size()) range->after = std::vector<float>(errors.size());
    ++range;
  }
  return &lent_[bucket];
}

void ErrorFeedback::Commit(const Attempt& attempt, const Buckets& buckets,
                           std::span<const double> uses) {
  meant_for_ = {attempt.lineage, attempt.step + 1};
  // A loop skips a step with a NaN or an infinity. Its finite values may be huge, and their errors
  // would swamp the next steps.
  for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    if (buckets.bits(bucket) != 0 && !lent_[bucket].finite) return;
  }
  for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    if (buckets.bits(bucket) == 0) continue;
    for (auto range = lent_[bucket].ranges.begin();
         const size_t position : buckets.members(bucket)) {
      if (uses[position] > 0) errors_[buckets.gradients()[position].name].swap(range->after);
      ++range;
    }
  }
}

}  // namespace lightship::client
