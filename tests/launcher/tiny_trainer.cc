// Usage: tiny_trainer STEPS [SCRIPT]
//
// Adds up the indices of all the batches, so that the result shows any that was lost or repeated.
// It uses only the public API, and the package test builds it outside the checkout.
//
// SCRIPT is `veto` to refuse every step, `crash` to die in step 3, `crash-soon` to die after its
// third commit, `fail-late` to exit with 3 after the last step, or `ignore-outcome` to exit with 0
// however the loop ends.

#include <lightship/lightship.h>
#include <sysexits.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

namespace {

absl::Status Train(lightship::Manager& manager, int64_t steps, const std::string& script,
                   double& total) {
  for (int commits = 0;;) {
    const absl::StatusOr<bool> started = manager.StartStep(steps);
    if (!started.value_or(false)) return started.status();
    if (script == "veto") manager.ReportError("told to veto");
    if (script == "crash" && manager.step() == 3) std::_Exit(9);
    double sum = 0;
    for (const int64_t batch : manager.batches()) sum += static_cast<double>(batch);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));  // In place of computing.
    manager.Record("loss", 0.25);
    manager.Allreduce(lightship::Tensor(&sum, 1)).Wait().IgnoreError();
    const absl::StatusOr<bool> committed = manager.ShouldCommit();
    if (!committed.ok()) return committed.status();
    if (*committed) total += sum;
    if (*committed && ++commits == 3 && script == "crash-soon") std::_Exit(9);
  }
}

int Fail(const absl::Status& status) {
  std::cerr << status << '\n';
  return EXIT_FAILURE;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::string script = arguments.size() > 1 ? arguments[1] : "";
  double total = 0;
  const auto connected = lightship::Manager::Connect({.global_batches = 4});
  if (!connected.ok()) return Fail(connected.status());
  lightship::Manager& manager = **connected;
  manager.RegisterState("total", lightship::Tensor(&total, 1));
  const absl::Status status = Train(manager, std::stoll(arguments.at(0)), script, total);
  if (!status.ok()) return Fail(status);
  if (script == "ignore-outcome") return EXIT_SUCCESS;

  if (manager.outcome() == lightship::Outcome::kFinishedElsewhere) return EXIT_SUCCESS;
  // After n batches it should be 0 + 1 + ... + (n - 1).
  const int64_t batches = 4 * manager.step();
  const bool right = static_cast<int64_t>(total) == batches * (batches - 1) / 2;
  std::cout << "the total is " << (right ? "right" : "wrong") << " at step " << manager.step()
            << '\n';
  if (manager.outcome() == lightship::Outcome::kDrained) return EX_TEMPFAIL;
  return script == "fail-late" ? 3 : EXIT_SUCCESS;
}
