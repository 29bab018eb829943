// The managed groups. The arithmetic itself is tested in depth in tests/collective.

#include <array>
#include <limits>
#include <numeric>
#include <type_traits>
#include <vector>

#include "tests/client/fixture.h"

namespace lightship::test {
namespace {

using Collectives = WithLighthouse;

template <typename T>
T Make(int value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<T>(value);
  } else {
    return T::FromFloat(static_cast<float>(value));
  }
}

template <typename T>
double ValueOf(T element) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<double>(element);
  } else {
    return element.ToFloat();
  }
}

// For a group of three, whose ranks hold 1, 2 and 6.
template <typename T>
void ExpectEveryReduction(ProcessGroup& group) {
  for (const auto& [op, expected] : {std::pair(ReduceOp::kSum, 9), std::pair(ReduceOp::kAverage, 3),
                                     std::pair(ReduceOp::kMax, 6), std::pair(ReduceOp::kMin, 1)}) {
    std::vector<T> values(37, Make<T>(std::array{1, 2, 6}.at(group.rank())));
    Require(group.Allreduce(Tensor(values), op).Wait());
    for (const T value : values)
      EXPECT_EQ(ValueOf(value), expected) << NameOf(DataTypeOf<T>::value);
  }
}

// Each element of a rank's data is `offset` plus a number that depends on its rank.
void ExpectEveryKind(ProcessGroup& group, int32_t offset) {
  ASSERT_EQ(group.size(), 3);
  const int32_t rank = group.rank();
  std::array own = {offset + 10 * rank, offset + 10 * rank + 1};
  std::array<int32_t, 6> all{};
  EXPECT_OK(group.Allgather(Tensor(all), Tensor(own)).Wait());
  EXPECT_THAT(all,
              ElementsAre(offset, offset + 1, offset + 10, offset + 11, offset + 20, offset + 21));

  std::array<int32_t, 2> part{};
  for (int32_t& element : all) element += rank;
  EXPECT_OK(group.ReduceScatter(Tensor(part), Tensor(all), ReduceOp::kAverage).Wait());
  EXPECT_THAT(part, ElementsAre(own[0] + 1, own[1] + 1));

  EXPECT_OK(group.Broadcast(Tensor(own), /*root=*/2).Wait());
  EXPECT_THAT(own, ElementsAre(offset + 20, offset + 21));
  EXPECT_OK(group.Barrier().Wait());
}

TEST_F(Collectives, EveryTypeAndOperationReducesAcrossReplicas) {
  Team(3, With()).Run([](Manager& manager, int) {
    Begin(manager);
    ProcessGroup& group = manager.process_group();
    ExpectEveryReduction<Float16>(group);
    ExpectEveryReduction<BFloat16>(group);
    ExpectEveryReduction<float>(group);
    ExpectEveryReduction<double>(group);
    ExpectEveryReduction<int32_t>(group);
    ExpectEveryReduction<int64_t>(group);
    ExpectEveryReduction<uint8_t>(group);
    std::array any = {group.rank() == 1, false};
    std::array all = {group.rank() == 1, true};
    EXPECT_OK(group.Allreduce(Tensor(any), ReduceOp::kMax).Wait());
    EXPECT_OK(group.Allreduce(Tensor(all), ReduceOp::kMin).Wait());
    EXPECT_THAT(any, ElementsAre(true, false));
    EXPECT_THAT(all, ElementsAre(false, true));
    Commit(manager);
  });
}

TEST_F(Collectives, EveryKindStaysInItsOwnLaneOrReplica) {
  Team(3, With({.ranks_per_replica = 3})).Run([](Manager& manager, int replica) {
    Begin(manager);
    EXPECT_EQ(manager.replica_group().rank(), manager.rank());
    ExpectEveryKind(manager.process_group(), 100 * manager.rank());
    ExpectEveryKind(manager.replica_group(), 1000 * replica);
    Commit(manager);
  });
}

TEST_F(Collectives, AWeightedAverageDividesByTheSumOfTheWeights) {
  Team(3, With()).Run([](Manager& manager, int replica) {
    Begin(manager);
    const double tokens = std::array{10, 100, 0}.at(replica);
    double loss = std::array{20, 420, 0}.at(replica);
    EXPECT_OK(manager.Allreduce(Tensor(&loss, 1), ReduceOp::kAverage, tokens).Wait());
    EXPECT_DOUBLE_EQ(loss, 4);
    Commit(manager);
  });
}

TEST_F(Collectives, ShouldCommitWaitsForAllThatAreInFlight) {
  Team(2, With()).Run([](Manager& manager, int) {
    Begin(manager);
    std::vector<int64_t> values(200);
    std::iota(values.begin(), values.end(), 0);
    for (int64_t& value : values) (void)manager.Allreduce(Tensor(&value, 1));
    Commit(manager);
    for (size_t i = 0; i < values.size(); ++i) EXPECT_EQ(values[i], 2 * i);
  });
}

TEST_F(Collectives, AContinuationMayRunAnotherCollective) {
  Team(2, With()).Run([](Manager& manager, int replica) {
    Begin(manager);
    int32_t value = replica + 1;
    const Work both = manager.Allreduce(Tensor(&value, 1)).Then([&](const absl::Status&) {
      EXPECT_OK(manager.Allreduce(Tensor(&value, 1)).Wait());
    });
    EXPECT_OK(both.Wait());
    EXPECT_EQ(value, 6);
    Commit(manager);
  });
}

TEST_F(Collectives, AReplicaThatIsBeingHealedAddsTheIdentity) {
  Team team(2, With({.min_replicas = 1, .heal = HealMode::kOverlapped}));
  RunSteps(team.at(0), 1);
  team.Run([](Manager& manager, int replica) {
    for (Begin(manager); manager.process_group().size() < 2; Begin(manager)) Commit(manager);
    EXPECT_EQ(manager.contributing(), replica == 0);
    EXPECT_EQ(manager.is_primary(), replica == 0);
    EXPECT_EQ(manager.num_participants(), 1);
    EXPECT_EQ(manager.batches().size(), replica == 0 ? 1 : 0);
    const float own = replica == 0 ? 5 : std::numeric_limits<float>::quiet_NaN();
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kMax, ReduceOp::kMin}) {
      std::array values = {own, -own};
      EXPECT_OK(manager.Allreduce(Tensor(values), op).Wait());
      EXPECT_THAT(values, ElementsAre(5, -5));
    }
    std::array input = {own};
    std::array<float, 2> gathered{};
    EXPECT_OK(manager.process_group().Allgather(Tensor(gathered), Tensor(input)).Wait());
    EXPECT_THAT(gathered, ElementsAre(5, 0));
    manager.Record("loss", own);
    Commit(manager);
    EXPECT_EQ(manager.metrics().at("loss"), 5);
  });
}

struct Disagreement {
  const char* name;
  Work (*odd_call)(Manager& manager, std::array<float, 4>& values);
  const char* description;
};

// Replica b makes another call than the others' sum of four floats.
class Disagreeing : public WithLighthouse, public ::testing::WithParamInterface<Disagreement> {};

constexpr std::array<Disagreement, 5> kDisagreements = {{
    {"Length", [](Manager& m, std::array<float, 4>& v) { return m.Allreduce(Tensor(v.data(), 3)); },
     "3 x fp32"},
    {"Type",
     [](Manager& m, std::array<float, 4>& v) {
       return m.Allreduce(Tensor(v.data(), 4, DataType::kInt32));
     },
     "4 x int32"},
    {"Operation",
     [](Manager& m, std::array<float, 4>& v) { return m.Allreduce(Tensor(v), ReduceOp::kMax); },
     "allreduce max"},
    {"Skipped", [](Manager&, std::array<float, 4>&) { return Work(); }, "b/0"},
    {"Added",
     [](Manager& m, std::array<float, 4>& v) {
       m.Allreduce(Tensor(v)).Wait().IgnoreError();
       return m.Allreduce(Tensor(v));
     },
     "b/0"},
}};
INSTANTIATE_TEST_SUITE_P(, Disagreeing, ::testing::ValuesIn(kDisagreements),
                         [](const auto& info) { return info.param.name; });

TEST_P(Disagreeing, RefusesTheStepNamingBothCallsAndTheNextStepWorks) {
  Team(2, With()).Run([](Manager& manager, int replica) {
    std::array<float, 4> values = {1, 1, 1, 1};
    Begin(manager);
    const Work work =
        replica == 1 ? GetParam().odd_call(manager, values) : manager.Allreduce(Tensor(values));
    work.Wait().IgnoreError();
    EXPECT_FALSE(Require(manager.ShouldCommit()));
    EXPECT_THAT(manager.last_error(), AllOf(HasSubstr("b/0"), HasSubstr("allreduce sum, 4 x fp32"),
                                            HasSubstr(GetParam().description)));

    values.fill(1);
    Begin(manager);
    EXPECT_OK(manager.Allreduce(Tensor(values)).Wait());
    EXPECT_THAT(values, Each(2));
    Commit(manager);
    EXPECT_THAT(manager.last_error(), IsEmpty());
  });
}

}  // namespace
}  // namespace lightship::test
