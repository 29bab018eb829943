// Hybrid sharded data parallelism: each replica has the whole model, split over its ranks.
//
//   lightship run --replicas 2 --ranks-per-replica 2 --kill-every 2s -- build/bin/sharded [STEPS]
//
// Every step covers the same batches whoever is alive, so the kills do not change what is learned.

#include <lightship/lightship.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "model.h"

namespace {

constexpr int kBatchesPerStep = 8;
constexpr int kBatchSize = 64;
constexpr float kLearningRate = 0.5;
constexpr double kMaxNorm = 0.5;
constexpr int kExitDrained = 75;  // Asks to be started again.

template <typename T>
T OrExit(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  std::fprintf(stderr, "%s\n", result.status().ToString().c_str());
  std::exit(EXIT_FAILURE);
}

// One micro-batch. The whole weights and the whole gradient live only as long as this call.
// A collective that fails refuses the step by itself, so there is no error to handle here.
void AddGradient(lightship::Manager& manager, int64_t batch, std::vector<float>& weight_shard,
                 std::vector<float>& gradient_shard) {
  lightship::ProcessGroup& replica = manager.replica_group();
  std::vector<float> weights(weight_shard.size() * replica.size());
  replica.Allgather(lightship::Tensor(weights), lightship::Tensor(weight_shard))
      .Wait()
      .IgnoreError();

  std::vector<float> gradient(weights.size());
  for (int i = replica.rank(); i < kBatchSize; i += replica.size()) {
    const model::Sample sample = model::MakeSample(batch * kBatchSize + i);
    manager.Record("loss", model::Backward(sample, weights, gradient));
  }

  std::vector<float> sum(weight_shard.size());
  replica.ReduceScatter(lightship::Tensor(sum), lightship::Tensor(gradient)).Wait().IgnoreError();
  for (size_t i = 0; i < sum.size(); ++i) gradient_shard[i] += sum[i] / kBatchSize;
}

}  // namespace

int main(int argc, char** argv) {
  char* rest = nullptr;
  const int64_t steps = argc > 1 ? std::strtoll(argv[1], &rest, 10) : 2000;
  if (argc > 2 || steps <= 0 || (rest != nullptr && *rest != '\0')) {
    std::fprintf(stderr, "usage: %s [STEPS], where STEPS is a positive number\n", argv[0]);
    return EXIT_FAILURE;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  const auto manager = OrExit(lightship::Manager::Connect(
      {.global_batches = kBatchesPerStep, .heal = lightship::HealMode::kRolling}));

  // Each rank registers only its shard, and is healed by the rank of another replica that has it.
  const int ranks = manager->ranks_per_replica();
  std::vector<float> weights((model::kParameters + ranks - 1) / ranks);
  std::vector<float> gradient(weights.size());
  manager->RegisterState("weights", lightship::Tensor(weights));
  lightship::GradientSync sync(*manager);
  sync.Add("weights", lightship::Tensor(gradient));

  while (OrExit(manager->StartStep(steps))) {
    std::ranges::fill(gradient, 0.0F);
    for (const int64_t batch : sync.batches()) AddGradient(*manager, batch, weights, gradient);
    if (!OrExit(sync.Commit())) continue;  // The step's only traffic between replicas.

    // This fails if another rank of this replica has died. The replica is then healed as a whole.
    const absl::StatusOr<double> norm = sync.ClipNorm(kMaxNorm);
    if (!norm.ok()) continue;
    for (size_t i = 0; i < weights.size(); ++i) weights[i] -= kLearningRate * gradient[i];

    const int64_t step = manager->step();
    if (manager->is_primary() && manager->rank() == 0 && (step % 100 == 1 || step == steps)) {
      std::printf("step %ld: loss %.5f, gradient norm %.5f, %d replicas\n", step,
                  manager->metrics()["loss"], *norm, manager->num_participants());
    }
  }
  return manager->outcome() == lightship::Outcome::kDrained ? kExitDrained : EXIT_SUCCESS;
}
