#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "client/src/attempt.h"
#include "client/src/gradients/buckets.h"
#include "lib/collective/collective.h"

namespace lightship::client {

// What this rank has lost of each gradient by rounding, which it adds to that gradient's next
// reduction. It is on the host, wherever the gradients are.
//
// A reduction writes its errors beside the old ones, and only a commit takes them over. So a retry
// rounds the same values.
// The errors are kept by name, since a gradient may leave the list for some steps and come back.
class ErrorFeedback {
 public:
  // Returns the feedback for one of an attempt's reductions. It lasts until the next call for that
  // bucket. The first call after the buckets have changed must find no reduction running.
  collective::Feedback* Lend(const Attempt& attempt, const Buckets& buckets, size_t bucket);

  // Takes over the new errors, once all the attempt's quantized buckets have been committed. `uses`
  // is positive for each gradient that some replica produced.
  void Commit(const Attempt& attempt, const Buckets& buckets, std::span<const double> uses);

 private:
  std::unordered_map<std::string, std::vector<float>> errors_;
  std::pair<uint64_t, uint64_t> meant_for_;  // The lineage and the step.
  std::vector<collective::Feedback> lent_;   // By bucket.
};

}  // namespace lightship::client
