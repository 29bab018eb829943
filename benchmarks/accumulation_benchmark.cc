// What accumulating micro-batches saves, and how long a skipped collective takes to be diagnosed.
// The replicas are threads of this process, with a real lighthouse and real sockets on loopback.

#include <benchmark/benchmark.h>
#include <malloc.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <fstream>
#include <functional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "lib/base/clock.h"
#include "lib/base/invariant.h"
#include "lightship/lightship.h"
#include "server/lighthouse/server.h"

namespace lightship {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr int kTensors = 16;
constexpr size_t kTensorCount = 2 << 20;
constexpr double kGradientBytes = kTensors * kTensorCount * sizeof(float);
constexpr int kWarmUpSteps = 2;
constexpr int kTimedSteps = 12;

// Runs a job to its end, with `train` on one thread for each replica.
void RunJob(int replicas, int batches, const std::function<void(int, Manager&)>& train) {
  const auto lighthouse = server::LighthouseServer::Start({.log_events = false}).value();
  std::vector<std::jthread> threads;
  threads.reserve(replicas);
  for (int index = 0; index < replicas; ++index) {
    threads.emplace_back([&, index] {
      train(index, *Manager::Connect({.address = lighthouse->address(),
                                      .replica = std::to_string(index),
                                      .min_replicas = replicas,
                                      .batches_per_replica = batches,
                                      .drain_on_sigterm = false})
                        .value());
    });
  }
}

// The most that this process has had resident since ResetPeak.
double PeakBytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  double kibibytes = 0;
  INVARIANT(status >> kibibytes);
  return kibibytes * 1024;
}

void ResetPeak() {
  malloc_trim(0);
  INVARIANT(std::ofstream("/proc/self/clear_refs") << "5" << std::flush);
}

struct Cost {
  Seconds step{};
  double extra_bytes = 0;  // For each replica, beyond its gradients.
};

// Two replicas. A micro-batch sleeps for `compute`, as a host does while its accelerator works.
// Nothing is declared Ready, so the reduction does not overlap it.
Cost Train(int micro_batches, Seconds compute) {
  constexpr int kReplicas = 2;
  std::vector<std::vector<float>> gradients(size_t{kReplicas} * kTensors,
                                            std::vector<float>(kTensorCount, 1));
  ResetPeak();
  const double before = PeakBytes();
  std::vector<Seconds> steps;
  RunJob(kReplicas, micro_batches, [&](int index, Manager& manager) {
    GradientSync sync(manager);
    for (int i = 0; i < kTensors; ++i) {
      sync.Add(std::to_string(i), Tensor(gradients[index * kTensors + i]));
    }
    for (Time start = Clock::now(); manager.StartStep(kWarmUpSteps + kTimedSteps).value();
         start = Clock::now()) {
      for ([[maybe_unused]] const int64_t batch : sync.batches()) {
        std::this_thread::sleep_for(compute);
      }
      INVARIANT(sync.Commit().value());
      if (index == 0 && manager.step() > kWarmUpSteps) steps.emplace_back(Clock::now() - start);
    }
  });
  std::ranges::sort(steps);
  return {steps[steps.size() / 2], (PeakBytes() - before) / kReplicas};
}

// Measures a reduction, makes a micro-batch as long, and compares 1 and 4 of them in a step.
void Accumulation(benchmark::State& state) {
  for (auto _ : state) {
    // A reduction takes longer after a pause than straight after another, so measure it twice.
    const Seconds guess = Train(1, Seconds(0)).step;
    const Seconds compute = Train(1, guess).step - guess;
    const Cost one = Train(1, compute);
    const Cost four = Train(4, compute);
    state.SetIterationTime(four.step.count());
    state.counters = {{"compute_ms", 1000 * compute.count()},
                      {"reduction_ms", 1000 * (one.step - compute).count()},
                      {"batches_per_s_1", 1 / one.step.count()},
                      {"batches_per_s_4", 4 / four.step.count()},
                      {"speedup", 4 * one.step / four.step},
                      {"extra_gradients_1", one.extra_bytes / kGradientBytes},
                      {"extra_gradients_4", four.extra_bytes / kGradientBytes}};
  }
}
BENCHMARK(Accumulation)->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);

// Three replicas, of which one skips an allreduce. From the moment all have made their calls until
// all have the verdict.
void DiagnoseSkippedCollective(benchmark::State& state) {
  constexpr int kReplicas = 3;
  constexpr int kTrials = 40;
  for (auto _ : state) {
    std::vector<Seconds> trials;
    std::barrier together(kReplicas);
    RunJob(kReplicas, 1, [&](int index, Manager& manager) {
      std::mt19937 random(1);
      float value = 0;
      // Every other attempt is a good one, which keeps the job clear of max_retries.
      for (bool faulty = true; manager.StartStep(kTrials).value(); faulty = !faulty) {
        // The fault comes at any point between two heartbeats.
        if (faulty) std::this_thread::sleep_for(std::chrono::milliseconds(random() % 250));
        together.arrive_and_wait();
        const Time start = Clock::now();
        if (!faulty || index != 1) manager.Allreduce(Tensor(&value, 1)).Wait().IgnoreError();
        INVARIANT(manager.ShouldCommit().value() != faulty);
        together.arrive_and_wait();
        if (!faulty || index != 0) continue;
        trials.emplace_back(Clock::now() - start);
        INVARIANT(manager.last_error().find("1/0 voted after 0") != std::string::npos);
      }
    });
    std::ranges::sort(trials);
    state.SetIterationTime(trials[trials.size() / 2].count());
    state.counters["slowest_ms"] = 1000 * trials.back().count();
  }
}
BENCHMARK(DiagnoseSkippedCollective)->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace lightship
