#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lightship/gradient_sync.h"
#include "lightship/manager.h"
#include "tests/gradients/journal.h"
#include "tests/support/model.h"

namespace lightship::test {

// One rank that trains the Model with a GradientSync. Its methods throw on an error.
class Learner {
 public:
  // A job starts from the weights of seed 0. Give a joiner another, so that it needs its heal.
  Learner(Manager& manager, std::function<void(Note)> report, uint64_t seed = 0);
  Learner(Manager& manager, Journal& journal, uint64_t seed = 0);

  // Starts a step, and trains on until `reached` is true at the start of one.
  void BeginWhen(const std::function<bool()>& reached);
  // The same, until there are this many contributors.
  void Assemble(int replicas);

  // Computes the gradients of the step in progress. Calls `after_batch`, if set, after each batch.
  void Compute(const std::function<void()>& after_batch = {});
  // Commits, and applies the update if that returns true.
  bool Commit();
  // From inside a step, goes on until one has been committed.
  void FinishStep();
  // Commits this many steps. Call it between steps.
  void Train(int steps);

  GradientSync& sync() { return sync_; }
  std::vector<double>& shard() { return shard_; }
  std::vector<double>& gradient() { return gradient_; }

 private:
  void AddGradient(int64_t batch);
  std::vector<int64_t> ReducedBatches() const;
  void Report(Note::Kind kind, int64_t step, std::vector<int64_t> batches = {});

  Manager& manager_;
  std::function<void(Note)> report_;
  Model model_;
  std::vector<double> shard_;
  std::vector<double> gradient_;
  // Two more gradients, from which the batches in a reduction can be read off. Batch i adds 1 to
  // the first and i to the second, in a slot that no batch near it shares.
  std::vector<double> presence_;
  std::vector<double> indices_;
  GradientSync sync_;
};

// Throws unless a step starts.
void Begin(Manager& manager);

}  // namespace lightship::test
