#include "client/src/gradients/error_feedback.h"

#include <algorithm>

namespace lightship::client {

collective::Feedback* ErrorFeedback::Lend(const Attempt& attempt, const Buckets& buckets,
                                          size_t bucket) {
  // After a rollback, or steps that this rank has missed, the errors belong to other weights.
  const decltype(meant_for_) now(attempt.lineage, attempt.step);
  if (std::exchange(meant_for_, now) != now) errors_.clear();

  lent_.resize(buckets.size());
  std::vector<float>& copy = lent_[bucket].errors;
  copy.clear();
  copy.reserve(buckets.count(bucket));
  for (const size_t position : buckets.members(bucket)) {
    const Buckets::Gradient& gradient = buckets.gradients()[position];
    std::vector<float>& errors = errors_[gradient.name];
    if (errors.size() != gradient.tensor.count()) errors.assign(gradient.tensor.count(), 0);
    copy.resize(gradient.offset);
    copy.insert(copy.end(), errors.begin(), errors.end());
  }
  copy.resize(buckets.count(bucket));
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
  for (size_t position = 0; position < buckets.gradients().size(); ++position) {
    const Buckets::Gradient& gradient = buckets.gradients()[position];
    if (buckets.bits(gradient.bucket) == 0 || uses[position] == 0) continue;
    std::vector<float>& errors = errors_[gradient.name];
    std::copy_n(lent_[gradient.bucket].errors.data() + gradient.offset, errors.size(),
                errors.begin());
  }
}

}  // namespace lightship::client
