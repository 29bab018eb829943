// The allreduce that rounds, in groups of every shape.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "tests/collective/local_group.h"
#include "tests/collective/values.h"

namespace lightship::test {
namespace {

using collective::Feedback;
using Terms = std::vector<std::vector<float>>;

Terms NormalTerms(int ranks, size_t count) {
  std::mt19937 random(3);
  std::normal_distribution<float> normal;
  Terms terms(ranks, std::vector<float>(count));
  for (std::vector<float>& term : terms) {
    for (float& value : term) value = normal(random);
  }
  return terms;
}

Work Start(LocalRank& rank, Tensor tensor, int bits, Feedback* feedback = nullptr,
           ReduceOp op = ReduceOp::kSum) {
  return rank.Submit({.kind = collective::Kind::kAllreduce,
                      .input = tensor,
                      .output = tensor,
                      .op = op,
                      .bits = bits,
                      .feedback = feedback});
}

// Returns the sum, after checking that all ranks have the same bits.
std::vector<float> Sum(LocalGroup& group, Terms terms, int bits,
                       std::vector<Feedback>* feedback = nullptr) {
  const auto statuses = group.Run([&](LocalRank& rank) {
    return Start(rank, Tensor(terms[rank.rank()]), bits,
                 feedback == nullptr ? nullptr : &feedback->at(rank.rank()));
  });
  EXPECT_THAT(statuses, ::testing::Each(absl::OkStatus()));
  for (const std::vector<float>& result : terms) {
    EXPECT_TRUE(result.empty() ||
                std::memcmp(result.data(), terms[0].data(), result.size() * sizeof(float)) == 0);
  }
  return std::move(terms[0]);
}

// The norm of the error, over that of the exact sum of the first `contributors` terms.
double RelativeError(const std::vector<float>& sum, const Terms& terms, int contributors) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < sum.size(); ++i) {
    double exact = 0;
    for (int rank = 0; rank < contributors; ++rank) exact += terms[rank][i];
    error += std::pow(sum[i] - exact, 2);
    norm += exact * exact;
  }
  return std::sqrt(error / norm);
}

// Normal values reach about 2.8 in a block, and one rounding errs by a step over the root of 12.
double TwoRoundings(int bits) { return std::sqrt(2 / 12.0) * 2.8 / ((1 << (bits - 1)) - 1); }

class QuantizedGroup : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, QuantizedGroup, ::testing::Values(2, 3, 4, 7, 16, 33, 40, 64));

TEST_P(QuantizedGroup, ErrsByTwoRoundingsWhateverItsSize) {
  LocalGroup group(GetParam());
  for (const int bits : {8, 4}) {
    for (const size_t count : {500, 20'001}) {
      const Terms terms = NormalTerms(group.size(), count);
      const double error = RelativeError(Sum(group, terms, bits), terms, group.size());
      EXPECT_LT(error, (count < 1000 ? 1.2 : 1.05) * TwoRoundings(bits)) << bits << " " << count;
      EXPECT_GT(error, 0.7 * TwoRoundings(bits));
    }
    EXPECT_THAT(Sum(group, Terms(group.size()), bits), ::testing::IsEmpty());
  }
}

TEST_P(QuantizedGroup, LosesNothingThatItsFeedbackDoesNotHold) {
  constexpr size_t kCount = 9000;
  LocalGroup group(GetParam(), GetParam() - 1);
  const Terms terms = NormalTerms(group.size(), kCount);
  // The two ranges meet in the middle of a block.
  Terms errors(group.size(), std::vector<float>(kCount));
  std::vector<Feedback> feedback;
  for (const std::span<const float> each : errors) {
    feedback.push_back({{{0, each.first(1000), std::vector<float>(1000)},
                         {1000, each.subspan(1000), std::vector<float>(kCount - 1000)}}});
  }
  std::vector<float> total(kCount);
  const auto add_half = [&](const std::vector<float>& more) {
    for (size_t i = 0; i < kCount; ++i) total[i] += more[i] / 2;
  };
  for (int step = 0; step < 2; ++step) {
    add_half(Sum(group, terms, 4, &feedback));
    for (int rank = 0; rank < group.size(); ++rank) {
      for (const Feedback::Range& range : feedback[rank].ranges) {
        std::ranges::copy(range.after, errors[rank].data() + range.offset);
      }
    }
  }
  for (const std::vector<float>& each : errors) add_half(each);
  EXPECT_LT(RelativeError(total, terms, group.contributors()), 1e-6);
}

TEST_P(QuantizedGroup, PassesNanAndInfinityOnAndTellsEveryRank) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  LocalGroup group(GetParam());
  Terms terms(group.size(), std::vector<float>(9000, 1));
  terms[0][1] = std::numeric_limits<float>::quiet_NaN();
  terms[1][4000] = terms[0][8999] = kInfinity;
  terms.back()[4001] = terms[1][8999] = -kInfinity;
  std::vector<Feedback> feedback(group.size());
  const std::vector<float> sum = Sum(group, terms, 4, &feedback);
  EXPECT_TRUE(std::isnan(sum[1]) && std::isnan(sum[8999]));
  EXPECT_EQ(sum[4000], kInfinity);
  EXPECT_EQ(sum[4001], -kInfinity);
  EXPECT_EQ(std::ranges::count_if(sum, [](float value) { return !std::isfinite(value); }), 4);
  for (const Feedback& each : feedback) EXPECT_FALSE(each.finite);
}

// The first case also has more chunks than a rank may send ahead.
TEST(QuantizedAllreduce, CrossesChunksAndPieces) {
  for (const auto& [ranks, count] : {std::pair(2, (16 << 20) + 77), std::pair(33, 33 * 66'000)}) {
    LocalGroup group(ranks);
    std::vector<float> term(count);
    for (int i = 0; i < count; ++i) term[i] = static_cast<float>(i % 1009);
    // Only one rank has feedback, and only for the last values. It stands for one more term.
    std::vector<Feedback> feedback(ranks);
    const size_t offset = count - 100'000;
    feedback[1].ranges = {{offset, std::span(term).subspan(offset), std::vector<float>(100'000)}};
    const std::vector<float> sum = Sum(group, Terms(ranks, term), 8, &feedback);
    float worst = 0;
    for (size_t i = 0; i < term.size(); ++i) {
      const auto copies = static_cast<float>(i < offset ? ranks : ranks + 1);
      worst = std::max(worst, std::abs(sum[i] / copies - term[i]));
    }
    EXPECT_LT(worst, 2 * 1008.0 / 127);
  }
}

TEST(QuantizedAllreduce, Averages16BitFloatsWhoseSumTheyCannotHold) {
  LocalGroup group(3);
  std::vector<Values> values(3, Values(DataType::kFloat16, 300, {60'000, 0, -60'000}));
  const Values expected = values[0];
  EXPECT_THAT(group.Run([&](LocalRank& rank) {
    return Start(rank, values[rank.rank()].tensor(), 8, nullptr, ReduceOp::kAverage);
  }),
              ::testing::Each(absl::OkStatus()));
  for (const Values& result : values) EXPECT_TRUE(result == expected);
}

TEST(QuantizedAllreduce, NamesARankThatRoundsOtherwise) {
  LocalGroup group(2);
  Terms terms(2, std::vector<float>(10));
  const auto statuses = group.Run(
      [&](LocalRank& rank) { return Start(rank, Tensor(terms[rank.rank()]), 4 << rank.rank()); });
  EXPECT_THAT(std::string(statuses[0].message()),
              ::testing::ContainsRegex("a/0 called .* as int4, but b/0 called .* as int8"));
}

TEST(QuantizedAllreduce, RefusesWhatItCannotRound) {
  LocalGroup group(1);
  double wide = 1;
  float narrow = 1;
  EXPECT_TRUE(absl::IsInvalidArgument(Start(group[0], Tensor(&wide, 1), 8).Wait()));
  EXPECT_TRUE(absl::IsInvalidArgument(
      Start(group[0], Tensor(&narrow, 1), 8, nullptr, ReduceOp::kMax).Wait()));
}

}  // namespace
}  // namespace lightship::test
