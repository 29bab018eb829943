// How the cost of an audit and of a heal grows with the number of tensors, which have 1 KiB each.
// Two replicas are threads of this process, with a real lighthouse and real sockets on loopback.
// Each counter is the processor time of all three together, in milliseconds.
//
//   register   one replica registers its state
//   audit      a step whose audit passes
//   naming     a step whose audit finds one tensor to differ, until both have its name
//   blocking   a heal in which all differs, until the joiner contributes
//   rolling    the same in a rolling heal, beside steps that sleep for 5 microseconds a tensor
//
// With callback:0 each tensor is registered by itself, and with callback:1 they are one state.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lightship/lightship.h"
#include "server/lighthouse/server.h"

namespace lightship {
namespace {

constexpr size_t kTensorCount = 256;
constexpr std::chrono::microseconds kComputePerTensor{5};

struct Shape {
  size_t tensors = 0;
  bool callback = false;
};

template <typename Action>
double ProcessorMs(const Action& action) {
  const std::clock_t start = std::clock();
  action();
  return 1000.0 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

std::string NameOf(size_t tensor) {
  return absl::StrCat("model.decoder.layers.", tensor / 1000, ".mixture.experts.", tensor % 1000,
                      ".down_projection.weight");
}

struct Replica {
  Replica(Shape shape, const std::string& name, Options options)
      : weights(shape.tensors * kTensorCount) {
    options.replica = name;
    options.heartbeat_timeout = absl::Minutes(1);
    options.drain_on_sigterm = false;
    manager = Manager::Connect(options).value();
    register_ms = ProcessorMs([&] { Register(shape); });
  }

  void Register(Shape shape) {
    State all;
    for (size_t i = 0; i < shape.tensors; ++i) {
      all.tensors.push_back({NameOf(i), Tensor(weights).Slice(i * kTensorCount, kTensorCount)});
    }
    if (!shape.callback) {
      for (const auto& [name, tensor] : all.tensors) manager->RegisterState(name, tensor);
      return;
    }
    const auto load = [this](const State& state) {
      for (size_t i = 0; i < state.tensors.size(); ++i) {
        std::copy_n(static_cast<const int32_t*>(state.tensors[i].tensor.data()), kTensorCount,
                    &weights[i * kTensorCount]);
      }
      return absl::OkStatus();
    };
    manager->RegisterState("all", [all] { return all; }, load);
  }

  absl::Status Step(std::chrono::microseconds compute = {}) const {
    if (const auto started = manager->StartStep(); !started.ok()) return started.status();
    std::this_thread::sleep_for(compute);
    return manager->ShouldCommit().status();
  }

  std::vector<int32_t> weights;
  std::unique_ptr<Manager> manager;
  double register_ms = 0;
};

void MeasureAudit(Shape shape, benchmark::UserCounters& counters) {
  constexpr int kSteps = 5;
  const auto lighthouse = server::LighthouseServer::Start({.log_events = false}).value();
  const Options options = {.address = lighthouse->address(), .min_replicas = 2, .audit_every = 1};
  const Replica a(shape, "a", options);
  Replica b(shape, "b", options);
  const auto on_both = [&](const auto& action) {
    const std::jthread other([&] { action(b); });
    action(a);
  };
  const auto train = [&](const Replica& replica) {
    for (int step = 0; step < kSteps; ++step) INVARIANT(replica.Step().ok());
  };
  on_both(train);
  counters["register"] = a.register_ms;
  counters["audit"] = ProcessorMs([&] { on_both(train); }) / kSteps;

  b.weights.back() = 1;
  counters["naming"] = ProcessorMs([&] {
    on_both([&](const Replica& replica) {
      absl::Status status;
      while (status.ok()) status = replica.Step();
      INVARIANT(status.ToString().find(NameOf(shape.tensors - 1)) != std::string::npos);
    });
  });
}

double HealMs(Shape shape, HealMode mode) {
  const auto lighthouse = server::LighthouseServer::Start({.log_events = false}).value();
  const Options options = {.address = lighthouse->address(), .heal = mode, .audit_every = 0};
  const auto compute = kComputePerTensor * static_cast<int64_t>(shape.tensors);
  Replica donor(shape, "donor", options);
  std::iota(donor.weights.begin(), donor.weights.end(), 1);
  INVARIANT(donor.Step().ok());
  const Replica joiner(shape, "joiner", options);
  const auto train_until_healed = [&](const Replica& replica) {
    do {
      INVARIANT(replica.Step(compute).ok());
    } while (replica.manager->num_participants() < 2);
  };
  const double took = ProcessorMs([&] {
    const std::jthread other([&] { train_until_healed(donor); });
    train_until_healed(joiner);
  });
  INVARIANT(joiner.weights == donor.weights);
  return took;
}

void ManyTensors(benchmark::State& state) {
  const Shape shape = {static_cast<size_t>(state.range(0)), state.range(1) != 0};
  for (auto _ : state) {
    state.counters["blocking"] = HealMs(shape, HealMode::kBlocking);
    state.counters["rolling"] = HealMs(shape, HealMode::kRolling);
    MeasureAudit(shape, state.counters);
  }
}
BENCHMARK(ManyTensors)
    ->ArgNames({"tensors", "callback"})
    ->ArgsProduct({{10'000, 100'000}, {0, 1}})
    ->Iterations(1)
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace lightship
