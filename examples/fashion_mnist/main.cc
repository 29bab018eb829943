// Trains on Fashion-MNIST while replicas come and go:
//
//   lightship run --replicas 3 --kill-every 3s -- fashion_mnist

#include <lightship/lightship.h>
#include <sysexits.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <unordered_set>
#include <utility>

#include "checkpoint.h"
#include "dataset.h"
#include "model.h"
#include "settings.h"

namespace {

// Exits on an error. A peer's failure is never reported as one, so there is nothing to retry.
void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << "fashion_mnist: " << status.message() << '\n';
  std::_Exit(EXIT_FAILURE);
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Returns the number of batches that it computed more than once, or a final error.
absl::StatusOr<int> Train(const Settings& settings, Dataset& data, Model& model,
                          lightship::Manager& manager) {
  lightship::GradientSync sync(manager);
  sync.Add("gradients", lightship::Tensor(model.gradients));
  std::unordered_set<int64_t> computed;
  int recomputed = 0;

  // StartStep waits for a quorum. If this replica is behind, it fetches the state from a peer.
  absl::StatusOr<bool> more;
  while ((more = manager.StartStep(/*until=*/settings.steps)).value_or(false)) {
    model.gradients.setZero();
    for (const int64_t batch : sync.batches()) {
      manager.Record("loss", model.AddGradients(data.Shuffled(batch, settings.batch_size)));
      if (!computed.insert(batch).second) {
        ++recomputed;
        std::cerr << "recomputed batch " << batch << '\n';  // Printed now, in case of a kill later.
      }
    }
    // Commit averages the gradients. After false, batches() lists only those that a lost peer had.
    const absl::StatusOr<bool> committed = sync.Commit();
    if (!committed.ok()) return committed.status();
    if (!*committed) continue;
    model.Update(static_cast<double>(manager.step()) / static_cast<double>(settings.steps));
    if (manager.is_primary() && manager.step() % settings.checkpoint_every == 0) {
      Check(SaveCheckpoint(settings.checkpoint, model, manager));
    }
  }
  if (!more.ok()) return more.status();
  return recomputed;
}

}  // namespace

int main(int argc, char** argv) {
  const Settings settings = Settings::Parse(argc, argv);
  Dataset training = Check(Dataset::Load(settings.data + "/train"));
  const Dataset test = Check(Dataset::Load(settings.data + "/t10k"));
  Model model;

  // The lighthouse's address and this replica's name come from the environment. With
  // global_batches, a step covers the same images however many replicas are alive.
  const auto manager = Check(lightship::Manager::Connect(
      {.global_batches = settings.global_batches, .heal = lightship::HealMode::kRolling}));
  // Register everything that an update changes, so that a heal copies it.
  manager->RegisterState("weights", lightship::Tensor(model.weights));
  manager->RegisterState("velocity", lightship::Tensor(model.velocity));
  Check(LoadCheckpoint(settings.checkpoint, model, *manager));

  const absl::StatusOr<int> trained = Train(settings, training, model, *manager);

  if (manager->outcome() == lightship::Outcome::kFinishedElsewhere) {
    std::cout << "the job finished without this replica\n";
    return EXIT_SUCCESS;
  }
  // After an error or a drain, the primary may be gone, and this may be the only copy of the state.
  const bool finished = manager->outcome() == lightship::Outcome::kFinished;
  if ((manager->is_primary() || !finished) && manager->committed_step().value_or(0) > 0) {
    Check(SaveCheckpoint(settings.checkpoint, model, *manager));
  }
  const int recomputed = Check(trained);
  if (manager->outcome() == lightship::Outcome::kDrained)
    return EX_TEMPFAIL;  // Exit code 75 asks to be started again.
  std::printf("test accuracy %.2f%%, weight hash %08x, batches recomputed %d\n",
              100 * model.Accuracy(test.All()), model.Hash(), recomputed);
  return EXIT_SUCCESS;
}
