// What the Gloo backend computes, against a plain reference.

#include <algorithm>
#include <cfenv>
#include <limits>
#include <numeric>
#include <random>

#include "tests/collective/local_group.h"
#include "tests/collective/reference.h"
#include "tests/support/status_matchers.h"

namespace lightship::collective {
namespace {

using test::InputOf;
using test::LocalGroup;
using test::LocalRank;
using test::Periodic;
using test::Reduced;
using test::Values;
using testing::Each;
using enum DataType;

// Too much for the route that small tensors take, in any group.
constexpr size_t kLargeBytes = 270'008;

std::vector<Values> Inputs(const LocalGroup& group, DataType type, size_t count) {
  std::vector<Values> inputs;
  inputs.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) inputs.push_back(InputOf(type, rank, count));
  return inputs;
}

template <typename Call>
void RunOk(LocalGroup& group, Call call) {
  EXPECT_THAT(group.Run(call), Each(absl::OkStatus()));
}

void CheckAllreduce(LocalGroup& group, DataType type, ReduceOp op, size_t count) {
  std::vector<Values> data = Inputs(group, type, count);
  RunOk(group, [&](LocalRank& r) { return r.Allreduce(data[r.rank()].tensor(), op); });
  EXPECT_EQ(std::ranges::count(data, Reduced(group.contributors(), type, op, 0, count)),
            group.size());
}

void CheckReduceScatter(LocalGroup& group, DataType type, ReduceOp op, size_t count) {
  std::vector<Values> inputs = Inputs(group, type, count * group.size());
  std::vector<Values> outputs(group.size(), Values(type, count));
  // Odd ranks work in place.
  RunOk(group, [&](LocalRank& r) {
    const Tensor input = inputs[r.rank()].tensor();
    const Tensor own = input.Slice(r.rank() * count, count);
    return r.ReduceScatter(r.rank() % 2 == 1 ? own : outputs[r.rank()].tensor(), input, op);
  });
  for (int rank = 0; rank < group.size(); ++rank) {
    Values expected = Reduced(group.contributors(), type, op, rank * count, count);
    Values input = InputOf(type, rank, count * group.size());
    if (rank % 2 == 1) {
      std::ranges::copy(expected.bytes(), input.bytes().data() + rank * count * SizeOf(type));
    } else {
      EXPECT_TRUE(outputs[rank] == expected) << "rank " << rank;
    }
    EXPECT_TRUE(inputs[rank] == input) << "rank " << rank;
  }
}

void CheckAllgather(LocalGroup& group, DataType type, size_t count) {
  std::vector<Values> inputs = Inputs(group, type, count);
  std::vector<Values> outputs = Inputs(group, type, count * group.size());
  Values expected(type, count * group.size());
  const size_t part = count * SizeOf(type);
  for (int rank = 0; rank < group.contributors(); ++rank) {
    std::copy_n(inputs[rank].bytes().data(), part, expected.bytes().data() + rank * part);
  }
  // Odd ranks work in place.
  RunOk(group, [&](LocalRank& r) {
    const Tensor output = outputs[r.rank()].tensor();
    if (r.rank() % 2 == 0) return r.Allgather(output, inputs[r.rank()].tensor());
    const Tensor own = output.Slice(r.rank() * count, count);
    std::copy_n(inputs[r.rank()].bytes().data(), part, static_cast<uint8_t*>(own.data()));
    return r.Allgather(output, own);
  });
  EXPECT_EQ(std::ranges::count(outputs, expected), group.size());
}

void CheckBroadcast(LocalGroup& group, DataType type, size_t count, int root) {
  std::vector<Values> data = Inputs(group, type, count);
  RunOk(group, [&](LocalRank& r) { return r.Broadcast(data[r.rank()].tensor(), root); });
  EXPECT_EQ(std::ranges::count(data, InputOf(type, root, count)), group.size());
}

void CheckAll(LocalGroup& group, DataType type, size_t count) {
  for (const ReduceOp op : test::kAllOps) {
    if (type == kBool && op == ReduceOp::kAverage) continue;
    SCOPED_TRACE(Describe(Signature{Kind::kAllreduce, op, type, false, 0, count}));
    CheckAllreduce(group, type, op, count);
    CheckReduceScatter(group, type, op, count);
  }
  SCOPED_TRACE(absl::StrCat(count, " x ", NameOf(type)));
  CheckAllgather(group, type, count);
  CheckBroadcast(group, type, count, 0);
  CheckBroadcast(group, type, count, group.contributors() - 1);
  RunOk(group, [](LocalRank& r) { return r.Barrier(); });
}

// The number of ranks, and how many of them contribute.
class GlooResult : public testing::TestWithParam<std::pair<int, int>> {
 protected:
  LocalGroup group_{GetParam().first, GetParam().second};
};

INSTANTIATE_TEST_SUITE_P(Groups, GlooResult,
                         testing::Values(std::pair(1, 1), std::pair(2, 2), std::pair(2, 1),
                                         std::pair(3, 3), std::pair(5, 5), std::pair(5, 3)));

TEST_P(GlooResult, EveryCollectiveMatchesTheReference) {
  for (const DataType type : test::kAllTypes) {
    for (const size_t count : {size_t{0}, size_t{1}, size_t{45}, kLargeBytes / SizeOf(type)}) {
      CheckAll(group_, type, count);
    }
  }
}

TEST_P(GlooResult, TensorsOfManySegmentsMatchTheReference) {
  // Whole pieces, and then one of a single element.
  CheckAllreduce(group_, kFloat32, ReduceOp::kSum, group_.size() * (size_t{1} << 19) + 1);
  CheckAllreduce(group_, kFloat16, ReduceOp::kAverage, 1'500'007);
  CheckReduceScatter(group_, kFloat32, ReduceOp::kSum, (size_t{1} << 18) + 1);
  CheckReduceScatter(group_, kBFloat16, ReduceOp::kAverage, 400'009);
  CheckBroadcast(group_, kInt64, 700'001, 0);
}

TEST_P(GlooResult, AWeightedAverageDividesByTheContributorsWeights) {
  const std::array<double, 5> weights = {10, 100.5, 0, 7, 9};
  const double total = std::accumulate(&weights[0], &weights[0] + group_.contributors(), 0.0);
  for (const DataType type : {kBFloat16, kFloat32, kFloat64}) {
    for (const size_t count : {size_t{3}, kLargeBytes}) {
      for (const double scale : {1, 0}) {
        std::vector<Values> data = Inputs(group_, type, count);
        RunOk(group_, [&](LocalRank& r) {
          return r.Allreduce(data[r.rank()].tensor(), ReduceOp::kAverage,
                             scale * weights[r.rank()]);
        });
        const Values expected = Reduced(group_.contributors(), type, ReduceOp::kAverage, 0, count,
                                        scale == 0 ? 1 : total);
        EXPECT_EQ(std::ranges::count(data, expected), group_.size()) << NameOf(type) << count;
      }
    }
  }
}

TEST_P(GlooResult, TheSumBehindAnAverageNeitherOverflowsNorRounds) {
  for (const auto& [type, value] : {std::pair(kFloat16, 65504.0), std::pair(kBFloat16, 255.0),
                                    std::pair(kUInt8, 255.0), std::pair(kInt32, -0x1p31)}) {
    for (const size_t count : {size_t{9}, kLargeBytes}) {
      const Values same = Periodic(type, 0, count, [v = value](size_t) { return v; });
      std::vector<Values> data(group_.size(), same);
      RunOk(group_,
            [&](LocalRank& r) { return r.Allreduce(data[r.rank()].tensor(), ReduceOp::kAverage); });
      EXPECT_EQ(std::ranges::count(data, same), group_.size()) << NameOf(type) << " " << count;
    }
  }
}

TEST_P(GlooResult, AllRanksRoundAlikeWhateverTheirCallersMode) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (const size_t count : {size_t{1000}, kLargeBytes / sizeof(float)}) {
    std::vector<std::vector<float>> data(group_.size(), std::vector<float>(count));
    for (std::vector<float>& input : data)
      std::ranges::generate(input, [&] { return normal(random); });
    RunOk(group_, [&](LocalRank& r) {
      std::fesetround(r.rank() == 0 ? FE_UPWARD : FE_TONEAREST);
      const Work work = r.Allreduce(Tensor(data[r.rank()]), ReduceOp::kAverage);
      std::fesetround(FE_TONEAREST);
      return work;
    });
    EXPECT_EQ(std::ranges::count(data, data[0]), group_.size());
  }
}

TEST(GlooLargeGroup, NeedsOnlyPeersAtAPowerOfTwo) {
  LocalGroup group(37, 35);
  ASSERT_LT(group.SpecOf(0).peers.size(), 13);
  CheckAll(group, kFloat32, 3);
  CheckAll(group, kInt64, 1001);
}

}  // namespace
}  // namespace lightship::collective
