#include "lib/collective/collective.h"

#include <array>
#include <limits>

#include "lib/collective/gloo/frame.h"
#include "tests/support/status_matchers.h"

namespace lightship::collective {
namespace {

using absl::StatusCode;
using test::Fails;

auto Refused(const char* text) { return Fails(StatusCode::kInvalidArgument, text); }

// As rank 1 of 3, where rank 2 is being healed.
absl::Status Check(const Collective& collective) { return Validate(collective, 1, 3, 2); }

TEST(Validate, RefusesBadTensors) {
  std::array<float, 4> data{};
  EXPECT_OK(Validate(Tensor(data)));
  EXPECT_OK(Validate(Tensor()));
  EXPECT_THAT(Validate(Tensor(nullptr, 1, DataType::kFloat32)), Refused("null pointer"));
  EXPECT_THAT(Validate(Tensor(data.data(), static_cast<size_t>(-1))), Refused("negative length"));
  EXPECT_THAT(Validate(Tensor(data.data(), 1, static_cast<DataType>(8))), Refused("unknown"));
  EXPECT_THAT(Validate(Tensor(data.data(), 1, DataType::kFloat32, {Device::Kind{2}})),
              Refused("kind of device"));
  EXPECT_THAT(Validate(Tensor(reinterpret_cast<char*>(data.data()) + 1, 1, DataType::kFloat32)),
              Refused("misaligned"));
}

TEST(Validate, RefusesBadReductions) {
  const auto allreduce = [](ReduceOp op, std::optional<double> weight,
                            DataType type = DataType::kFloat32) {
    const Tensor empty(nullptr, 0, type);
    return Check({Kind::kAllreduce, empty, empty, op, 0, weight});
  };
  EXPECT_OK(allreduce(ReduceOp::kAverage, 0));
  EXPECT_THAT(allreduce(static_cast<ReduceOp>(4), {}), Refused("allreduce: the operation"));
  EXPECT_THAT(allreduce(ReduceOp::kAverage, {}, DataType::kBool), Refused("bool has no average"));
  EXPECT_THAT(allreduce(ReduceOp::kSum, 1), Refused("a weight was given with sum"));
  using Limits = std::numeric_limits<double>;
  for (const double weight : {-1.0, Limits::infinity(), Limits::quiet_NaN()}) {
    EXPECT_THAT(allreduce(ReduceOp::kAverage, weight), Refused("finite and not negative"));
  }
}

TEST(Validate, RefusesARootThatIsNoContributor) {
  EXPECT_OK(Check({.kind = Kind::kBroadcast, .root = 1}));
  EXPECT_THAT(Check({.kind = Kind::kBroadcast, .root = 2}), Refused("from 0 to 1"));
  EXPECT_THAT(Check({.kind = Kind::kBroadcast, .root = -1}), Refused("from 0 to 1"));
}

TEST(Validate, RefusesPartsThatDoNotFit) {
  std::array<float, 9> data{};
  const Tensor all(data);
  const Tensor whole = all.Slice(0, 6);
  for (const Kind kind : {Kind::kAllgather, Kind::kReduceScatter}) {
    const auto with = [&](const Tensor& part) {
      return kind == Kind::kAllgather ? Check({kind, part, whole}) : Check({kind, whole, part});
    };
    EXPECT_OK(with(all.Slice(6, 2)));
    EXPECT_OK(with(all.Slice(2, 2)));
    EXPECT_THAT(with(all.Slice(0, 2)), Refused("not its part 1"));
    EXPECT_THAT(with(all.Slice(5, 2)), Refused("not its part 1"));
    EXPECT_THAT(with(all.Slice(6, 3)), Refused("has 6 elements but needs 3 x 3"));
    EXPECT_THAT(with(Tensor(&data[6], 2, DataType::kInt32)), Refused("the same type"));
    EXPECT_THAT(with(Tensor(nullptr, 2, DataType::kFloat32)), Refused("null pointer"));
  }
}

TEST(Describe, ShowsWhatRanksMustShareAndNothingElse) {
  const Tensor in(nullptr, 6, DataType::kBFloat16);
  const auto text = [&](Kind kind, std::optional<double> weight = {}) {
    return Describe(Collective{kind, in, in, ReduceOp::kAverage, 2, weight});
  };
  EXPECT_EQ(text(Kind::kAllreduce), "allreduce average, 6 x bf16");
  EXPECT_EQ(text(Kind::kAllreduce, 5), "allreduce weighted average, 6 x bf16");
  EXPECT_EQ(text(Kind::kAllgather), "allgather, 6 x bf16");
  EXPECT_EQ(text(Kind::kReduceScatter), "reduce-scatter average, 6 x bf16");
  EXPECT_EQ(text(Kind::kBroadcast), "broadcast from rank 2, 6 x bf16");
  EXPECT_EQ(text(Kind::kBarrier), "barrier");
}

const Frame kFrame = {
    .position = {.step = 1ULL << 40, .between_steps = true, .number = 3},
    .call = {Kind::kBroadcast, ReduceOp::kMin, DataType::kBool, true, 70'000, 1ULL << 41},
    .bytes = 1ULL << 42,
};

TEST(Frame, SurvivesEncoding) {
  ASSERT_OK_AND_ASSIGN(const Frame decoded, DecodeFrame(Encode(kFrame)));
  EXPECT_TRUE(decoded == kFrame);
}

TEST(Frame, RefusesOtherLengths) {
  const EncodedFrame bytes = Encode(kFrame);
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(DecodeFrame({bytes.data(), size}).status(),
                Fails(StatusCode::kDataLoss, "malformed"));
  }
}

TEST(Frame, EveryChangedByteIsRefusedOrNoticed) {
  for (size_t at = 0; at < kFrameSize; ++at) {
    for (int flip = 1; flip < 256; ++flip) {
      EncodedFrame bytes = Encode(kFrame);
      bytes[at] ^= static_cast<std::byte>(flip);
      const absl::StatusOr<Frame> frame = DecodeFrame(bytes);
      if (!frame.ok()) continue;
      ASSERT_TRUE(Encode(*frame) == bytes) << at;
      const absl::Status status = CompareFrames(kFrame, "a/0", *frame, "b/0");
      ASSERT_FALSE(status.ok()) << at;
      ASSERT_THAT(std::string(status.message()), testing::Not(testing::HasSubstr("unknown")));
    }
  }
}

}  // namespace
}  // namespace lightship::collective
