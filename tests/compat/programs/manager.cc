// Usage: manager STEPS CHECKPOINT_FOLDER
// Trains with a Manager and its own allreduce.

#include "problem.h"

int main(int, char** argv) {
  Model model;
  const auto manager = Checked(
      lightship::Manager::Connect({.min_replicas = 1, .global_batches = 6, .audit_every = 5}));
  manager->RegisterState("weights", lightship::Tensor(model.weights));
  manager->RegisterState(
      "velocity",
      [&]() -> absl::StatusOr<lightship::State> {
        return lightship::State{.tensors = {{"values", lightship::Tensor(model.velocity)}}};
      },
      [&](const lightship::State& state) {
        model.velocity = *static_cast<const Vector*>(state.tensors.at(0).tensor.data());
        return absl::OkStatus();
      });
  Load(argv[2], *manager, model);

  while (Checked(manager->StartStep(std::atol(argv[1])))) {
    Vector gradient = {};
    const std::vector<int64_t> batches = manager->batches();
    for (const int64_t batch : batches) model.AddGradient(batch, gradient);
    manager->Allreduce(lightship::Tensor(gradient), lightship::ReduceOp::kAverage, batches.size())
        .Wait()
        .IgnoreError();
    if (!Checked(manager->ShouldCommit())) continue;
    model.Apply(gradient);
    Committed(argv[2], *manager, model);
  }
  return manager->outcome() == lightship::Outcome::kFinishedElsewhere;
}
