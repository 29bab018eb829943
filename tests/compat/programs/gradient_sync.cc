// Usage: gradient_sync STEPS CHECKPOINT_FOLDER
// Trains with a GradientSync, and is healed while the others compute.

#include "problem.h"

int main(int, char** argv) {
  Model model;
  Vector gradient = {};
  const auto manager = Checked(lightship::Manager::Connect(
      {.global_batches = 6, .heal = lightship::HealMode::kOverlapped, .audit_every = 5}));
  manager->RegisterState("weights", lightship::Tensor(model.weights));
  manager->RegisterState("velocity", lightship::Tensor(model.velocity));
  Load(argv[2], *manager, model);

  lightship::GradientSync sync(*manager, {.bucket_bytes = 16});
  sync.Add("slopes", lightship::Tensor(gradient).Slice(0, 2));
  sync.Add("bias", lightship::Tensor(&gradient[2], 1));
  while (Checked(manager->StartStep(std::atol(argv[1])))) {
    gradient = {};
    for (const int64_t batch : sync.batches()) model.AddGradient(batch, gradient);
    sync.Ready("slopes");
    if (!Checked(sync.Commit())) continue;
    model.Apply(gradient);
    Committed(argv[2], *manager, model);
  }
  return manager->outcome() == lightship::Outcome::kFinishedElsewhere;
}
