#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "lib/collective/collective.h"
#include "tests/collective/values.h"
#include "tests/gradients/lab.h"

namespace lightship::test {
namespace {

using absl::StatusCode;
using ::testing::DoubleEq;
using ::testing::ElementsAre;

// Passes allreduces on to a real group.
class CountingGroup final : public ProcessGroup {
 public:
  explicit CountingGroup(ProcessGroup& real) : real_(real) {}
  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  int calls = 0;

 private:
  Work Submit(const collective::Collective& collective) override {
    ++calls;
    return real_.Allreduce(collective.output, collective.op);
  }

  ProcessGroup& real_;
};

TEST(GlobalNorm, IsZeroWithNoGroupsAndNoTensors) {
  for (const double p : {0.5, 1.0, 2.0, kInfinity}) {
    EXPECT_EQ(Require(GlobalNorm({}, p)), 0);
    EXPECT_EQ(Require(ClipGlobalNorm({Tensor()}, 0, p)), 0);
  }
}

TEST(GlobalNorm, TakesEveryTypeWithoutOverflowingIt) {
  for (const DataType type :
       {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32, DataType::kFloat64}) {
    Values values(type, 4900 + 1, {-512, 512});
    values.Set(4900, 0);
    EXPECT_EQ(Require(GlobalNorm({values.tensor()}, 2)), 512 * 70);
    EXPECT_EQ(Require(GlobalNorm({values.tensor()}, 1)), 512 * 4900);
    values.Set(4900, -1024);
    EXPECT_EQ(Require(ClipGlobalNorm({values.tensor()}, 2, kInfinity)), 1024);
    EXPECT_EQ(Require(GlobalNorm({values.tensor()}, 1)), 4900 + 2);
  }
}

TEST(GlobalNorm, SpansBothGroupsThoughOneRankHasNoGradients) {
  Lab(2, {.ranks_per_replica = 2}).Run([](Manager& manager, int replica) {
    std::array<double, 4> all = {2, 0, -3, 6};
    const int index = 2 * replica + manager.rank();
    std::vector<Tensor> own;
    if (index != 1) own.emplace_back(&all[index], 1);
    const std::vector<ProcessGroup*> groups = {&manager.process_group(), &manager.replica_group()};
    Begin(manager);
    EXPECT_EQ(Require(GlobalNorm(own, 1, groups)), 11);
    EXPECT_DOUBLE_EQ(Require(GlobalNorm(own, 3, groups)), std::cbrt(251));
    EXPECT_EQ(Require(GlobalNorm(own, kInfinity, groups)), 6);
    const double before = all[index];
    EXPECT_EQ(Require(ClipGlobalNorm(own, 3.5, 2, groups)), 7);
    EXPECT_EQ(all[index], before / 2);
    EXPECT_TRUE(Require(manager.ShouldCommit()));
  });
}

TEST(GlobalNorm, GivesEveryShardTheMaximumFromOneCollective) {
  Lab(1, {.ranks_per_replica = 3}).Run([](Manager& manager, int) {
    std::vector<double> shard =
        std::vector<std::vector<double>>{{0.8, -0.1}, {1, -3.2}, {}}[manager.rank()];
    CountingGroup group(manager.replica_group());
    Begin(manager);
    EXPECT_EQ(Require(GlobalNorm({Tensor(shard)}, kInfinity, {&group})), 3.2);
    EXPECT_EQ(group.calls, 1);
    EXPECT_EQ(Require(ClipGlobalNorm({Tensor(shard)}, 1.6, kInfinity, {&group})), 3.2);
    EXPECT_EQ(group.calls, 2);
    if (manager.rank() == 0) {
      EXPECT_THAT(shard, ElementsAre(0.4, -0.05));
    }
  });
}

TEST(GlobalNorm, IsNanEverywhereIfOneElementIsAndThenClipsNothing) {
  Lab(2).Run([](Manager& manager, int replica) {
    std::vector<double> values(20, 7);
    if (replica == 1) values[3] = kNan;
    Begin(manager);
    for (const double p : {2.0, kInfinity}) {
      EXPECT_TRUE(
          std::isnan(Require(ClipGlobalNorm({Tensor(values)}, 1, p, {&manager.process_group()}))));
      EXPECT_EQ(values[0], 7);
    }
  });
}

TEST(GlobalNorm, LeavesNobodyWaitingForARankWithBadInput) {
  Lab(2, {.ranks_per_replica = 2}).Run([](Manager& manager, int replica) {
    const bool bad = replica == 1 && manager.rank() == 1;
    const std::vector<ProcessGroup*> groups = {&manager.process_group(), &manager.replica_group()};
    const auto fails = [&](const char* text) {
      return bad ? Fails(StatusCode::kInvalidArgument, text)
                 : Fails(StatusCode::kAborted, static_cast<const char*>("another rank"));
    };
    std::array<int32_t, 1> integers{};
    Begin(manager);
    EXPECT_THAT(GlobalNorm({bad ? Tensor(integers) : Tensor()}, 2, groups), fails("int32"));
    EXPECT_THAT(GlobalNorm({}, bad ? 0 : 2, groups), fails("p is 0"));
    EXPECT_THAT(ClipGlobalNorm({}, bad ? -1 : 1, 2, groups), fails("max_norm"));
    EXPECT_TRUE(Require(manager.ShouldCommit()));
  });
}

TEST(ReplicaNorm, IsKnownToALaneThatIsWhollyFrozen) {
  Lab(2, {.ranks_per_replica = 2}).Run([](Manager& manager, int replica) {
    std::array<double, 2> gradient = {6.0 * replica, replica == 0 ? -8.0 : 0.0};
    GradientSync sync(manager);
    if (manager.rank() == 1) sync.Add("adapter", Tensor(gradient));
    Begin(manager);
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_EQ(Require(sync.Norm(kInfinity)), 4);
    EXPECT_EQ(Require(sync.ClipNorm(100)), 5);
    EXPECT_EQ(Require(sync.ClipNorm(1)), 5);
    EXPECT_DOUBLE_EQ(Require(sync.Norm()), 1);
    if (manager.rank() == 1) {
      EXPECT_THAT(gradient, ElementsAre(DoubleEq(0.6), DoubleEq(-0.8)));
    }
  });
}

TEST(ReplicaNorm, CountsAnUnshardedGradientOnceAndClipsEveryCopy) {
  Lab(1, {.ranks_per_replica = 2}).Run([](Manager& manager, int) {
    double shard = manager.rank() == 0 ? 2 : 3;
    double whole = 6;
    GradientSync sync(manager);
    sync.Add("shard", Tensor(&shard, 1));
    sync.Add("whole", Tensor(&whole, 1), {.sharded = false});
    Begin(manager);
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_EQ(Require(sync.ClipNorm(3.5)), 7);
    EXPECT_EQ(whole, 3);
  });
}

}  // namespace
}  // namespace lightship::test
