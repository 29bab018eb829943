#include "tests/gradients/learner.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <stdexcept>
#include <utility>

#include "tests/support/wait.h"

namespace lightship::test {
namespace {

constexpr size_t kSlots = 256;

}  // namespace

Learner::Learner(Manager& manager, std::function<void(Note)> report, uint64_t seed)
    : manager_(manager),
      report_(std::move(report)),
      model_{.ranks = manager.ranks_per_replica()},
      gradient_(model_.shard_size),
      presence_(kSlots),
      indices_(kSlots),
      // One bucket for each gradient, so that a fault can fall between two.
      sync_(manager, {.bucket_bytes = 1}) {
  const std::vector<double> weights = model_.InitialWeights(seed);
  const std::span<const double> shard = model_.Shard(weights, manager.rank());
  shard_.assign(shard.begin(), shard.end());
  manager.RegisterState("weights", Tensor(shard_));
  sync_.Add("presence", Tensor(presence_));
  sync_.Add("weights", Tensor(gradient_));
  sync_.Add("indices", Tensor(indices_));
}

Learner::Learner(Manager& manager, Journal& journal, uint64_t seed)
    : Learner(manager, [&journal](Note note) { journal.Add(std::move(note)); }, seed) {}

void Learner::BeginWhen(const std::function<bool()>& reached) {
  for (Begin(manager_); !reached(); Begin(manager_)) {
    Compute();
    Commit();
  }
}

void Learner::Assemble(int replicas) {
  BeginWhen([&] { return manager_.num_participants() == replicas; });
}

void Learner::Compute(const std::function<void()>& after_batch) {
  for (auto* gradient : {&gradient_, &presence_, &indices_}) std::ranges::fill(*gradient, 0);
  for (const int64_t batch : sync_.batches()) {
    AddGradient(batch);
    presence_[batch % kSlots] += 1;
    indices_[batch % kSlots] += static_cast<double>(batch);
    Report(Note::Kind::kComputed, manager_.step(), {batch});
    if (after_batch) after_batch();
  }
  sync_.Ready("presence");
}

void Learner::AddGradient(int64_t batch) {
  if (model_.ranks == 1) return model_.Accumulate(shard_, batch, 0, gradient_);
  std::vector<double> weights(shard_.size() * model_.ranks);
  manager_.replica_group().Allgather(Tensor(weights), Tensor(shard_)).Wait().IgnoreError();
  std::vector<double> whole(weights.size());
  model_.Accumulate(weights, batch, manager_.rank(), whole);
  std::vector<double> part(shard_.size());
  manager_.replica_group().ReduceScatter(Tensor(part), Tensor(whole)).Wait().IgnoreError();
  std::ranges::transform(gradient_, part, gradient_.begin(), std::plus());
}

bool Learner::Commit() {
  const int64_t epoch = manager_.epoch();
  const int64_t step = manager_.step();
  if (!Require(sync_.Commit())) {
    Report(Note::Kind::kRefused, step);
    return false;
  }
  Model::Descend(gradient_, shard_);
  if (manager_.epoch() != epoch) Report(Note::Kind::kRetried, step);
  Report(Note::Kind::kCommitted, step, ReducedBatches());
  return true;
}

void Learner::FinishStep() {
  for (Compute(); !Commit(); Compute()) Begin(manager_);
}

void Learner::Train(int steps) {
  for (int i = 0; i < steps; ++i) {
    Begin(manager_);
    FinishStep();
  }
}

std::vector<int64_t> Learner::ReducedBatches() const {
  std::vector<int64_t> batches;
  for (size_t slot = 0; slot < kSlots; ++slot) {
    if (presence_[slot] != 0) batches.push_back(std::llround(indices_[slot] / presence_[slot]));
  }
  std::ranges::sort(batches);
  return batches;
}

void Learner::Report(Note::Kind kind, int64_t step, std::vector<int64_t> batches) {
  report_({kind, manager_.replica(), manager_.rank(), step, std::move(batches),
           kind == Note::Kind::kCommitted ? shard_ : std::vector<double>()});
}

void Begin(Manager& manager) {
  if (!Require(manager.StartStep())) throw std::runtime_error("the job has ended");
}

}  // namespace lightship::test
