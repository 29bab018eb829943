// GradientSync, norms, healing and the audit, wherever the tensors are.

#include <cmath>
#include <csignal>
#include <limits>

#include "lib/collective/memory.h"
#include "tests/collective/reference.h"
#include "tests/nccl/ranks.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using enum DataType;

std::vector<double> DoublesIn(Values values) {
  const auto* first = static_cast<const double*>(values.tensor().data());
  return {first, first + values.tensor().count()};
}

class Training : public OnEveryRoute {};
RUN_ON_EVERY_ROUTE(Training);

TEST_P(Training, GradientsOfEveryTypeAreAveragedInEveryWireFormat) {
  Run({.replicas = 3}, [&](Rank& rank) {
    constexpr std::array kFloats = {kFloat16, kBFloat16, kFloat32, kFloat64};
    for (const WireFormat wire : {WireFormat::kWiden, WireFormat::kNative, WireFormat::kCompress}) {
      rank.Begin();
      GradientSync sync(rank.manager(), {.predivide = 4, .bucket_bytes = 300, .wire = wire});
      // Every third is on the host, and one is empty.
      std::vector<Array> gradients;
      for (int i = 0; i < 12; ++i) {
        gradients.emplace_back(InputOf(kFloats[i % 4], rank.lane().rank(), 37 * i),
                               on_gpu() && i % 3 != 1);
        sync.Add(std::to_string(i), gradients.back().tensor());
      }
      for (int i = 0; i < 6; ++i) sync.Ready(std::to_string(i));
      // The last rank's share of the last gradient does not count.
      if (rank.lane().rank() == 2) sync.Unused("11");
      ASSERT_TRUE(Require(sync.Commit())) << rank.manager().last_error();
      for (int i = 0; i < 12; ++i) {
        EXPECT_TRUE(gradients[i].Read() ==
                    Reduced(i == 11 ? 2 : 3, kFloats[i % 4], ReduceOp::kAverage, 0, 37 * i, 3))
            << i;
      }
    }
  });
}

TEST_P(Training, QuantizedGradientsAreTheSameBitsAsOnTheHost) {
  Run({.replicas = 3}, [&](Rank& rank) {
    const auto reduce = [&](bool gpu) {
      GradientSync sync(rank.manager(), {.wire = WireFormat::kInt4});
      std::vector<Values> results;
      for (int step = 0; step < 2; ++step) {
        rank.Begin();
        sync.Clear();
        std::vector<Array> gradients;
        for (const DataType type : {kFloat16, kBFloat16, kFloat32, kFloat32, kFloat64}) {
          gradients.emplace_back(InputOf(type, rank.lane().rank(), 333), gpu);
          sync.Add(std::to_string(gradients.size()), gradients.back().tensor());
        }
        EXPECT_TRUE(Require(sync.Commit())) << rank.manager().last_error();
        for (Array& gradient : gradients) results.push_back(gradient.Read());
      }
      return results;
    };
    const std::vector<Values> on_host = reduce(false);
    EXPECT_TRUE(reduce(on_gpu()) == on_host);
    EXPECT_FALSE(on_host[2] == on_host[7]) << "the second step had no feedback";
  });
}

TEST_P(Training, ALostReplicasBatchesAreMadeUpAndNoneIsComputedTwice) {
  const RankSetup setup = {.replicas = 3,
                           .options = {.min_replicas = 2, .global_batches = 6},
                           .endings = {{2, {-SIGKILL, ""}}}};
  Run(setup, [&](Rank& rank) {
    rank.Assemble(3);
    GradientSync sync(rank.manager(), {.op = ReduceOp::kSum});
    const Device device = on_gpu() ? TheGpu().device() : Device();
    sync.Add("counts", 6, kFloat64, {}, device);
    for (int computed = 0;; rank.Begin()) {
      std::vector<double> counts(6);
      for (const int64_t batch : sync.batches()) {
        counts[batch % 6] += 1;
        ++computed;
      }
      Array gradient = Place({kFloat64, 6, counts});
      sync.Rebind("counts", gradient.tensor());
      sync.Ready("counts");
      if (rank.replica == 2) raise(SIGKILL);
      if (Require(sync.Commit())) {
        EXPECT_THAT(DoublesIn(gradient.Read()), testing::Each(1));
        EXPECT_EQ(computed, 3);
        return;
      }
      EXPECT_THAT(DoublesIn(gradient.Read()), testing::Each(0));
    }
  });
}

TEST_P(Training, ASurvivorReducesAgainWithoutAnotherPass) {
  const RankSetup setup = {
      .replicas = 3, .options = {.min_replicas = 2}, .endings = {{2, {-SIGKILL, ""}}}};
  Run(setup, [&](Rank& rank) {
    GradientSync sync(rank.manager());
    Array gradient = Place(InputOf(kBFloat16, rank.replica, 500));
    sync.Add("gradient", gradient.tensor());
    rank.Assemble(3, sync);
    rank.Begin();
    gradient.Write(InputOf(kBFloat16, rank.replica, 500));
    if (rank.replica == 2) SetControl("stall");
    sync.Ready("gradient");
    if (rank.replica == 2) {
      if (by_nccl() && !OnRealGpu())
        Await("a kernel", [] { return ReadControl("running_collectives") > 0; });
      // On a real GPU the others may have finished already, but they cannot commit.
      raise(SIGKILL);
    }
    EXPECT_TRUE(Require(sync.Commit()));
    EXPECT_TRUE(gradient.Read() == Reduced(2, kBFloat16, ReduceOp::kAverage, 0, 500));
  });
}

TEST_P(Training, NormsSpanShardsAndClippingScalesThem) {
  Run({.options = {.ranks_per_replica = 2}}, [&](Rank& rank) {
    const double inf = std::numeric_limits<double>::infinity();
    const bool first = rank.manager().rank() == 0;
    // Longer than a kernel has threads. Together with the rest, the squares add up to 1,000,000.
    Array large = Place({kFloat16, first ? 360'000U : 0U, {1, -1}});
    Array small = Place({kFloat64, 1, {first ? 0.0 : -480.0}});
    Array host({kFloat32, 1, {first ? 640.0 : 0.0}}, false);
    GradientSync sync(rank.manager());
    sync.Add("large", large.tensor());
    sync.Add("small", small.tensor());
    sync.Add("host", host.tensor());
    rank.Begin();
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_EQ(Require(sync.Norm(1)), 360'000 + 480 + 640);
    EXPECT_NEAR(Require(sync.Norm(3)), std::cbrt(360'000 + std::pow(480, 3) + std::pow(640, 3)),
                1e-9);
    EXPECT_EQ(Require(sync.Norm(inf)), 640);
    EXPECT_EQ(Require(sync.ClipNorm(250)), 1000);
    EXPECT_TRUE(large.Read() == Values(kFloat16, large.tensor().count(), {0.25, -0.25}));
    EXPECT_THAT(DoublesIn(small.Read()), testing::ElementsAre(first ? 0 : -120));
    EXPECT_EQ(Require(sync.Norm()), 250);

    Array odd = Place({kBFloat16, 3, {1, first ? std::nan("") : 2, 3}});
    for (const double p : {2.0, inf}) {
      EXPECT_TRUE(
          std::isnan(Require(GlobalNorm({odd.tensor()}, p, {&rank.manager().replica_group()}))));
    }
  });
}

TEST_P(Training, StateIsHealedAndTheAuditMendsAReplicaThatDrifts) {
  Run({.replicas = 3, .options = {.audit_every = 1}}, [&](Rank& rank) {
    Manager& manager = rank.manager();
    // Passes through the pinned buffer in two pieces.
    constexpr size_t kCount = (size_t{2} << 20) + 5;
    Array weights = Place(InputOf(kFloat64, rank.replica, kCount));
    Array moments = Place(InputOf(kBFloat16, rank.replica, 77));
    manager.RegisterState("weights", weights.tensor());
    manager.RegisterState(
        "optimizer", [&] { return State{.tensors = {{"moments", moments.tensor()}}}; },
        [&](const State& state) {
          return collective::CopyBytes(moments.tensor(), state.tensors.at(0).tensor);
        });
    rank.Begin();
    std::array<int32_t, 1> donor = {manager.is_primary() ? rank.replica : 0};
    Require(rank.lane().Allreduce(Tensor(donor)).Wait());
    const auto expect_donors = [&] {
      EXPECT_TRUE(weights.Read() == InputOf(kFloat64, donor[0], kCount));
      EXPECT_TRUE(moments.Read() == InputOf(kBFloat16, donor[0], 77));
    };
    expect_donors();
    ASSERT_TRUE(rank.Commit()) << manager.last_error();
    rank.Begin();
    ASSERT_TRUE(rank.Commit()) << manager.last_error();

    Values drifted = InputOf(kFloat64, donor[0], kCount);
    drifted.Set(kCount - 1, 0.5);
    if (rank.replica == 1) weights.Write(drifted);
    rank.Begin();
    EXPECT_FALSE(rank.Commit());
    EXPECT_THAT(manager.last_error(), testing::HasSubstr("is hashed again"));
    rank.Begin();
    EXPECT_FALSE(rank.Commit());
    EXPECT_THAT(manager.last_error(), testing::HasSubstr("the state of b differs"));
    rank.Begin();
    expect_donors();
    Require(rank.lane().Allreduce(Place({kFloat32, 1}).tensor()).Wait());
    EXPECT_TRUE(rank.Commit()) << manager.last_error();
  });
}

TEST_P(Training, LaterStepsAllocateNothingAndKeepTheirCommunicators) {
  NEEDS_STAND_IN();
  Run({.options = {.audit_every = 2}}, [&](Rank& rank) {
    Array gradient = Place({kBFloat16, 1000, {1}});
    Array loss = Place({kFloat16, 1, {1}});
    Array weights = Place({kFloat32, 1000});
    rank.manager().RegisterState("weights", weights.tensor());
    GradientSync sync(rank.manager());
    sync.Add("gradient", gradient.tensor());
    const auto train = [&](int steps) {
      for (int step = 0; step < steps; ++step) {
        rank.Begin();
        Require(rank.lane().Allreduce(loss.tensor(), ReduceOp::kAverage).Wait());
        ASSERT_TRUE(Require(sync.Commit()));
        Require(sync.ClipNorm(1));
      }
    };
    train(4);
    // How many events are in use at once depends on timing, so the pool gets plenty.
    if (on_gpu()) {
      std::vector<collective::cuda::Event> events;
      while (events.size() < 8) events.push_back(Require(TheGpu().Mark(nullptr)));
    }
    const int64_t allocations = ReadControl("allocations");
    const int64_t communicators = ReadControl("communicators");
    train(20);
    EXPECT_EQ(ReadControl("allocations"), allocations);
    EXPECT_EQ(ReadControl("communicators"), communicators);
    EXPECT_EQ(ReadControl("open_communicators"), by_nccl() ? 1 : 0);
  });
}

TEST_P(Training, TheReplicasCommunicatorOutlastsItsEpoch) {
  NEEDS_STAND_IN();
  Run({.replicas = 1, .options = {.ranks_per_replica = 2}}, [&](Rank& rank) {
    Manager& manager = rank.manager();
    for (int attempt = 0; attempt < 4; ++attempt) {
      rank.Begin();
      EXPECT_EQ(manager.epoch(), attempt + 1);
      Array value = Place({kFloat32, 1, {1}});
      Require(manager.replica_group().Allreduce(value.tensor()).Wait());
      manager.ReportError("to end the epoch");
      EXPECT_FALSE(rank.Commit());
    }
    EXPECT_EQ(ReadControl("communicators"), by_nccl() ? 1 : 0);
  });
}

}  // namespace
}  // namespace lightship::test
