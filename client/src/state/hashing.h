#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/state/registry.h"
#include "lib/base/mutex.h"

namespace lightship::client {

// A large frozen tensor is audited in this many parts, one at a time.
inline constexpr uint64_t kFrozenSamples = 16;

struct NamedHash {
  std::string name;
  uint64_t hash = 0;
};

// The hashes of one audit: one for each replicated tensor and each metadata string, in a fixed
// order. They are named "weights" for a plain tensor, or "optimizer/exp_avg" and "optimizer
// (metadata)". Thread-safe.
class Hashing {
 public:
  // `saved` is for an audit. With `sample`, only that part of each large frozen tensor is read.
  // With `beside`, large state is hashed on a thread of its own, and must stay unchanged until Take
  // or Cancel. Otherwise this blocks.
  Hashing(SavedState saved, std::optional<uint64_t> sample, bool beside);
  ~Hashing() { Cancel(); }

  // A difference in these hashes may come from how they were taken: the trainer may have changed
  // its state meanwhile, or the replicas may disagree on what is frozen.
  bool provisional() const { return provisional_; }
  // Blocks for the result, which can be taken once.
  absl::StatusOr<std::vector<NamedHash>> Take() ABSL_LOCKS_EXCLUDED(mutex_);
  // Once this returns the state is no longer read.
  void Cancel() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  Tensor PartToRead(const Tensor& tensor, const TensorTraits& traits) const;
  absl::StatusOr<std::vector<NamedHash>> HashAll() const;
  absl::StatusOr<uint64_t> HashInStretches(const Tensor& tensor, uint64_t seed) const;

  const SavedState saved_;
  const std::optional<uint64_t> sample_;
  std::atomic<bool> cancelled_ = false;
  bool provisional_ = false;
  absl::StatusOr<std::vector<NamedHash>> result_;  // The thread's until it is joined.

  base::Mutex mutex_;
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship::client
