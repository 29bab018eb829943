// A heal's rate beside that of a plain TCP copy of the same bytes, on loopback. Each iteration runs
// both, so that they meet the same load. The time shown is the heal's, from the donor's capture to
// the joiner's install.
//
//   plain      bytes per second into memory that is already mapped, with no checksum
//   staged     the same for a heal of state that all differs, through a staged copy
//   cold       the same for an extra heal just before that one
//   in_place   the same for a joiner whose own state may be overwritten
//   equal      the same for state that the joiner has already
//   *_share    as a fraction of the plain copy's rate
//
// A virtual machine may hand idle memory back to its host, and then pays dearly to touch it again.
// The cold heal bears that cost, and the one after it reuses its pages.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "client/src/state/donor.h"
#include "client/src/state/joiner.h"
#include "lib/base/status_macros.h"
#include "lib/net/connect.h"

namespace lightship::client {
namespace {

template <typename Action>
absl::Status AddTime(double& seconds, const Action& action) {
  const Time start = Clock::now();
  absl::Status status = action();
  seconds += std::chrono::duration<double>(Clock::now() - start).count();
  return status;
}

struct Rank {
  Rank(const std::string& replica, size_t bytes)
      : peer{replica},
        key{"benchmark", 1, "secret", net::Purpose::kHeal, peer.name()},
        weights(bytes / sizeof(int32_t)) {}

  absl::Status Register(size_t tensors) {
    const size_t count = weights.size() / tensors;
    for (size_t i = 0; i < tensors; ++i) {
      RETURN_IF_ERROR(registry.Add(std::to_string(i), Tensor(weights).Slice(i * count, count), {}));
    }
    return absl::OkStatus();
  }

  net::Peer peer;
  net::ConnectionKey key;
  std::vector<int32_t> weights;
  StateRegistry registry;
};

class Pair {
 public:
  explicit Pair(size_t bytes) : donor_("donor", bytes), joiner_("joiner", bytes) {}

  absl::Status Start(size_t tensors) {
    std::iota(donor_.weights.begin(), donor_.weights.end(), 1);
    ASSIGN_OR_RETURN(port_, net::DataPort::Listen({"127.0.0.1", 0}));
    port_->Open(donor_.key);
    donor_.peer.address = port_->address().ToString();
    RETURN_IF_ERROR(donor_.Register(tensors));
    return joiner_.Register(tensors);
  }

  absl::Status CopyPlainly() {
    ASSIGN_OR_RETURN(const auto in, net::ConnectToPeer(joiner_.key, donor_.peer, never_));
    ASSIGN_OR_RETURN(const auto out, port_->Accept(donor_.key, joiner_.peer, never_));
    auto sent = std::async(std::launch::async, [&] {
      return net::SendAll(out, std::as_bytes(std::span(donor_.weights)), never_);
    });
    RETURN_IF_ERROR(
        net::ReceiveAll(in, std::as_writable_bytes(std::span(joiner_.weights)), never_));
    return sent.get();
  }

  absl::Status Heal(bool in_place) {
    ASSIGN_OR_RETURN(SavedState saved, donor_.registry.Save(StateRegistry::Use::kServeAll));
    Donor donor([](const absl::Status&) {});
    RETURN_IF_ERROR(donor.Offer({.port = port_, .key = donor_.key}, 0,
                                std::make_shared<ChunkSource>(saved.snapshot, saved.traits)));
    const HealRoute route = {.key = joiner_.key,
                             .donor = donor_.peer,
                             .cancellation = std::make_shared<net::Cancellation>()};
    return Joiner(joiner_.registry).Fetch(route, in_place, donor).error;
  }

  absl::Status CheckAndClear() {
    if (joiner_.weights != donor_.weights) return absl::DataLossError("the copy differs");
    std::ranges::fill(joiner_.weights, 0);
    return absl::OkStatus();
  }

 private:
  Rank donor_;
  Rank joiner_;
  std::shared_ptr<net::DataPort> port_;
  net::Cancellation never_;
};

absl::Status Measure(benchmark::State& state) {
  const auto bytes = static_cast<size_t>(state.range(0)) << 20;
  Pair pair(bytes);
  RETURN_IF_ERROR(pair.Start(state.range(1)));
  std::map<std::string, double> seconds;
  while (state.KeepRunning()) {
    const double before = seconds["staged"];
    RETURN_IF_ERROR(AddTime(seconds["plain"], [&] { return pair.CopyPlainly(); }));
    RETURN_IF_ERROR(AddTime(seconds["equal"], [&] { return pair.Heal(/*in_place=*/false); }));
    RETURN_IF_ERROR(pair.CheckAndClear());
    for (const std::string way : {"cold", "staged", "in_place"}) {
      RETURN_IF_ERROR(AddTime(seconds[way], [&] { return pair.Heal(way == "in_place"); }));
      RETURN_IF_ERROR(pair.CheckAndClear());
    }
    state.SetIterationTime(seconds["staged"] - before);
  }
  const double moved = static_cast<double>(bytes) * static_cast<double>(state.iterations());
  for (const auto& [way, time] : seconds) {
    state.counters[way] = moved / time;
    if (way != "plain") state.counters[way + "_share"] = seconds["plain"] / time;
  }
  return absl::OkStatus();
}

void Heal(benchmark::State& state) {
  if (const absl::Status status = Measure(state); !status.ok()) {
    state.SkipWithError(status.ToString().c_str());
  }
}

BENCHMARK(Heal)
    ->ArgNames({"MiB", "tensors"})
    ->Args({16, 4096})
    ->Args({1024, 1})
    ->Args({1024, 1024})
    ->Iterations(5)
    ->UseManualTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace lightship::client
