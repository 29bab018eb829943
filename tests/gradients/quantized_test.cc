// Gradients that travel in 8 or 4 bits, and the feedback of their rounding errors.

#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "tests/collective/values.h"
#include "tests/gradients/lab.h"

namespace lightship::test {
namespace {

using ::testing::Each;
using ::testing::FloatNear;

constexpr GradientSyncOptions kInt4 = {.op = ReduceOp::kSum, .wire = WireFormat::kInt4};
constexpr size_t kCount = 1000;

std::vector<float> Noise(int replica, int64_t step) {
  std::mt19937 random(100 * step + replica);
  std::normal_distribution<float> normal;
  std::vector<float> values(kCount);
  for (float& value : values) value = normal(random);
  return values;
}

// Commits one step of a GradientSync whose only gradient is `gradient`, and returns the result.
std::vector<float> Step(Manager& manager, GradientSync& sync, std::vector<float> gradient,
                        const char* name = "gradient") {
  sync.Clear();
  sync.Add(name, Tensor(gradient));
  Begin(manager);
  EXPECT_TRUE(Require(sync.Commit()));
  return gradient;
}

TEST(QuantizedGradients, AreAveragedInEveryTypeAndEachHasItsOwnScale) {
  Lab(3).Run([](Manager& manager, int replica) {
    for (const WireFormat wire : {WireFormat::kInt8, WireFormat::kInt4}) {
      const double factor = replica + 1;
      std::vector<float> large(5, static_cast<float>(1e6 * factor));
      std::vector<float> small(5, static_cast<float>(1e-6 * factor));
      std::vector<double> exact = {1e6 * factor, 0x1p-40 * factor};
      Values half(DataType::kFloat16, 200, {20'000 * factor, 0});
      GradientSync sync(manager, {.wire = wire});
      sync.Add("large", Tensor(large));
      sync.Add("small", Tensor(small));
      sync.Add("exact", Tensor(exact));
      sync.Add("half", half.tensor());
      Begin(manager);
      ASSERT_TRUE(Require(sync.Commit()));
      EXPECT_THAT(large, Each(FloatNear(2e6, 1)));
      EXPECT_THAT(small, Each(FloatNear(2e-6, 1e-12)));
      EXPECT_THAT(exact, ::testing::ElementsAre(2e6, 0x1p-39));
      EXPECT_TRUE(half == Values(DataType::kFloat16, 200, {40'000, 0}));
    }
  });
}

// As in DiLoCo, the two gradients take turns.
TEST(QuantizedGradients, AddUpToWhatIsTooSmallForOneStep) {
  Lab(3).Run([](Manager& manager, int) {
    GradientSync sync(manager, kInt4);
    std::array<double, 2> totals = {};
    for (int step = 0; step < 200; ++step) {
      const bool odd = step % 2 == 1;
      totals.at(step % 2) +=
          Step(manager, sync, {1, odd ? -0.02F : 0.01F}, odd ? "odd" : "even")[1];
    }
    // Without feedback both would be 0. The three ranks hold less than half a step each.
    EXPECT_NEAR(totals[0], 3, 2.5 / 7);
    EXPECT_NEAR(totals[1], -6, 2.5 / 7);
  });
}

TEST(QuantizedGradients, AreTheSameAfterRetriesAsWithoutThem) {
  const auto run = [](bool vetoes) {
    std::array<std::vector<std::vector<float>>, 3> results;
    Lab(3).Run([&](Manager& manager, int replica) {
      std::vector<float> gradient(kCount);
      GradientSync sync(manager, kInt4);
      sync.Add("gradient", Tensor(gradient));
      for (int attempt = 0; manager.step() < 4; ++attempt) {
        Begin(manager);
        // The order of the members differs between the two jobs, and decides who sums what.
        std::ranges::copy(Noise(manager.process_group().rank(), manager.step()), gradient.begin());
        sync.Ready("gradient");
        // The barrier has no rank veto before all have begun to round.
        manager.process_group().Barrier().Wait().IgnoreError();
        if (vetoes && attempt % 2 == 0 && replica == 1) manager.ReportError("once more");
        if (Require(sync.Commit())) results.at(replica).push_back(gradient);
      }
    });
    EXPECT_THAT(results, Each(results[0]));
    return results[0];
  };
  EXPECT_EQ(run(/*vetoes=*/true), run(/*vetoes=*/false));
}

TEST(QuantizedGradients, CarryNothingOverFromAStepThatOverflowed) {
  Lab(2).Run([](Manager& manager, int replica) {
    GradientSync sync(manager, kInt4);
    std::vector<float> huge = Noise(replica, 0);
    for (float& value : huge) value *= 1e30F;
    if (replica == 1) huge[0] = static_cast<float>(kInfinity);
    EXPECT_EQ(Step(manager, sync, huge)[0], kInfinity);
    EXPECT_THAT(Step(manager, sync, std::vector<float>(kCount, 1)), Each(FloatNear(2, 1e-5)));
  });
}

TEST(QuantizedGradients, AreZeroWhileUnusedAndKeepTheirFeedbackMeanwhile) {
  Lab(2).Run([](Manager& manager, int) {
    GradientSync sync(manager, kInt4);
    EXPECT_EQ(Step(manager, sync, {1, 0.01F})[1], 0);
    std::vector<float> unused = {5, 5};
    Begin(manager);
    sync.Rebind("gradient", Tensor(unused));
    sync.Unused("gradient");
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_THAT(unused, Each(0));
    EXPECT_NEAR(Step(manager, sync, {0, 0})[1], 0.02, 1e-6);
  });
}

TEST(QuantizedGradients, AreExactOnAReplicaThatIsAlone) {
  Lab(1).Run([](Manager& manager, int) {
    GradientSync sync(manager, kInt4);
    for (int step = 0; step < 2; ++step) {
      EXPECT_EQ(Step(manager, sync, Noise(0, step)), Noise(0, step));
    }
  });
}

}  // namespace
}  // namespace lightship::test
