// The reducers, and allreduce between ranks that are threads of this process, over loopback.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <vector>

#include "lib/collective/kernels.h"
#include "lib/collective/kernels/portable.h"
#include "tests/collective/local_group.h"
#include "tests/collective/values.h"

namespace lightship::collective {
namespace {

using test::LocalGroup;
using test::LocalRank;
using test::Values;

// One segment of a ring, which the cache holds.
constexpr int64_t kKernelBytes = 256 << 10;

template <auto Kernel>
void Sum(benchmark::State& state) {
  const auto type = static_cast<DataType>(state.range(0));
  Values a(type, kKernelBytes / SizeOf(type), {1, 2, 3});
  Values b = a;
  Values out = a;
  for (auto _ : state) Kernel(out.tensor(), a.tensor(), b.tensor(), ReduceOp::kSum);
  state.SetLabel(NameOf(type));
  state.SetBytesProcessed(state.iterations() * kKernelBytes);
}
BENCHMARK(Sum<Reduce>)->Name("Sum")->DenseRange(0, test::kAllTypes.size() - 1);
BENCHMARK(Sum<portable::Reduce>)->Name("PortableSum")->DenseRange(0, test::kAllTypes.size() - 1);

// From the first rank's call until the last rank's Wait returns.
template <DataType Type, ReduceOp Op>
void Allreduce(benchmark::State& state) {
  LocalGroup group(static_cast<int>(state.range(0)));
  std::vector<Values> data(group.size(), Values(Type, state.range(1) / SizeOf(Type)));
  const auto run = [&] {
    return std::ranges::all_of(
        group.Run([&](LocalRank& r) { return r.Allreduce(data[r.rank()].tensor(), Op); }),
        &absl::Status::ok);
  };
  bool ok = run();  // Connects.
  for (auto _ : state) ok = ok && run();
  if (!ok) state.SkipWithError("an allreduce failed");
  state.SetBytesProcessed(state.iterations() * state.range(1));
}

void Sizes(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgNames({"ranks", "bytes"})->UseRealTime()->Unit(benchmark::kMicrosecond);
  benchmark->ArgsProduct({{2, 4}, {4, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 64 << 20}});
}
BENCHMARK(Allreduce<DataType::kFloat32, ReduceOp::kSum>)->Name("AllreduceSumFp32")->Apply(Sizes);
BENCHMARK(Allreduce<DataType::kBFloat16, ReduceOp::kAverage>)
    ->Name("AllreduceAverageBf16")
    ->Apply(Sizes);

// The cost of a backend that is never used. Every epoch makes several, and uses few.
void UnusedBackend(benchmark::State& state) {
  LocalGroup group(4);
  const GroupSpec spec = group.SpecOf(0);
  for (auto _ : state) benchmark::DoNotOptimize(MakeGlooBackend(group.data_port(0), spec));
}
BENCHMARK(UnusedBackend);

// What a change of quorum costs the data plane: new backends, threads and connections.
void FirstBarrier(benchmark::State& state) {
  LocalGroup group(static_cast<int>(state.range(0)));
  for (auto _ : state) {
    group.NextEpoch();
    if (!group.Run([](LocalRank& r) { return r.Barrier(); })[0].ok()) {
      state.SkipWithError("a barrier failed");
      break;
    }
  }
}
BENCHMARK(FirstBarrier)->ArgName("ranks")->Arg(2)->Arg(4)->UseRealTime()->Iterations(200);

}  // namespace
}  // namespace lightship::collective
