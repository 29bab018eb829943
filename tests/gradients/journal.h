#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/base/mutex.h"
#include "tests/support/model.h"

namespace lightship::test {

// One thing that a Learner did.
struct Note {
  enum class Kind : uint8_t {
    kComputed,   // `batches` holds the one batch that was computed.
    kRefused,    // Commit returned false.
    kRetried,    // Commit returned true in another epoch than it was called in.
    kCommitted,  // `batches` has those of all replicas, and `shard` the weights afterwards.
  };

  Kind kind = Kind::kComputed;
  std::string replica;
  int rank = 0;
  int64_t step = 0;  // The step that was attempted.
  std::vector<int64_t> batches;
  std::vector<double> shard;

  std::string ToLine() const;
  // Reads what ToLine wrote. Returns nothing for any other line.
  static std::optional<Note> Parse(const std::string& line);
};

// The notes of one job, in which no replica's name is used twice. Thread-safe.
class Journal {
 public:
  // `global_batches` is 0 for a job that has batches_per_replica.
  explicit Journal(int ranks = 1, int global_batches = 0)
      : model_{.ranks = ranks}, global_batches_(global_batches) {}

  void Add(Note note);

  // Forgets the steps from this one on, as going back to a checkpoint does.
  void RollBack(int64_t step);

  int Count(Note::Kind kind) const;

  // The steps committed by the job, or by one replica's rank 0.
  int64_t steps() const;
  int64_t steps(const std::string& replica) const;

  // The batches of a committed step, ascending.
  std::vector<int64_t> batches(int64_t step) const;

  // How often the replica's ranks computed a batch again, or one that its step then left out. A
  // step that the replica did not outlive does not count.
  int Wasted(const std::string& replica) const;

  // Fails the test unless each batch so far is in exactly one step, and all the weights after
  // every step are those of a single process with the same batches. Returns the largest error.
  double Check() const;

 private:
  const Model model_;
  const int global_batches_;
  mutable base::Mutex mutex_;
  std::vector<Note> notes_ ABSL_GUARDED_BY(mutex_);
};

// The mean gradient of these batches, as a single process computes it.
std::vector<double> MeanGradient(const Model& model, const std::vector<double>& weights,
                                 const std::vector<int64_t>& batches);

// The batches of a step under global_batches.
std::vector<int64_t> GlobalBatches(int64_t step, int global_batches);

// Returns the relative error in the Euclidean norm, or infinity if the sizes differ or a value is
// NaN.
double RelativeError(std::span<const double> actual, std::span<const double> expected);

inline constexpr double kTolerance = 1e-9;

}  // namespace lightship::test
