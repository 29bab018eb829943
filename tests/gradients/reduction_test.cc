// The gradients that a step without faults produces.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <thread>
#include <vector>

#include "tests/collective/values.h"
#include "tests/gradients/lab.h"
#include "tests/gradients/traffic.h"

namespace lightship::test {
namespace {

using absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Gradients of every type, among them a scalar, an empty one and one that goes round the ring.
std::vector<Values> MixedGradients(double scale) {
  const std::vector<double> pattern = {scale, -2 * scale, 3 * scale, 0, 5 * scale};
  std::vector<Values> gradients;
  for (const size_t count : {1, 0, 37, 5}) {
    for (const DataType type :
         {DataType::kFloat16, DataType::kFloat32, DataType::kBFloat16, DataType::kFloat64}) {
      gradients.emplace_back(type, count, pattern);
    }
  }
  gradients.emplace_back(DataType::kFloat64, 33'000, pattern);
  return gradients;
}

void ExpectExactStep(Manager& manager, int replica, const GradientSyncOptions& options) {
  // Multiples of 3, whose sums and means every type holds exactly.
  std::vector<Values> gradients = MixedGradients(3 * (replica + 1));
  GradientSync sync(manager, options);
  for (size_t i = 0; i < gradients.size(); ++i) sync.Add(std::to_string(i), gradients[i].tensor());
  Begin(manager);
  ASSERT_TRUE(Require(sync.Commit()));
  const int n = manager.num_participants();
  const double mean = 1.5 * (n + 1);
  EXPECT_TRUE(gradients == MixedGradients(options.op == ReduceOp::kSum ? mean * n : mean))
      << "op " << static_cast<int>(options.op) << ", predivide " << options.predivide << ", wire "
      << static_cast<int>(options.wire);
}

class ExactReduction : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, ExactReduction, ::testing::Values(2, 3));

TEST_P(ExactReduction, HoldsForEveryTypeOperationPredivideAndWireFormat) {
  Lab(GetParam()).Run([](Manager& manager, int replica) {
    for (const auto wire : {WireFormat::kWiden, WireFormat::kNative, WireFormat::kCompress}) {
      for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage}) {
        ExpectExactStep(manager, replica, {.op = op, .wire = wire});
        ExpectExactStep(manager, replica,
                        {.op = op, .predivide = 4, .bucket_bytes = 40, .wire = wire});
      }
    }
  });
}

TEST_P(ExactReduction, HoldsForFlagsBesideTheGradients) {
  Lab(GetParam()).Run([](Manager& manager, int replica) {
    GradientSync sync(manager);
    std::array<bool, 2> flags = {replica == 1, false};
    Begin(manager);
    const Work work = manager.Allreduce(Tensor(flags), ReduceOp::kMax);
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_TRUE(work.done());
    EXPECT_THAT(flags, ElementsAre(true, false));
  });
}

template <typename T>
T MeanOf(Manager& manager, T value, const GradientSyncOptions& options) {
  GradientSync sync(manager, options);
  sync.Add("value", Tensor(&value, 1));
  Begin(manager);
  EXPECT_TRUE(Require(sync.Commit()));
  return value;
}

TEST(WireFormat, WideningOrPredividingKeepsA16BitSumInRange) {
  Lab(2).Run([](Manager& manager, int replica) {
    const Float16 large = Float16::FromFloat(replica == 0 ? 32768 : 49152);
    EXPECT_EQ(MeanOf(manager, large, {}).ToFloat(), 40960);
    EXPECT_EQ(MeanOf(manager, large, {.wire = WireFormat::kNative}).ToFloat(), kInfinity);
    EXPECT_EQ(MeanOf(manager, large, {.predivide = 2, .wire = WireFormat::kNative}).ToFloat(),
              40960);
  });
}

TEST(WireFormat, CompressionRoundsFp32Only) {
  Lab(2).Run([](Manager& manager, int replica) {
    const double value = replica == 0 ? 1 + 0x1p-10 : 3;
    const GradientSyncOptions compress = {.wire = WireFormat::kCompress};
    EXPECT_EQ(MeanOf(manager, static_cast<float>(value), compress), 2);
    EXPECT_EQ(MeanOf(manager, static_cast<float>(value), {}), 2 + 0x1p-11);
    EXPECT_EQ(MeanOf(manager, value, compress), 2 + 0x1p-11);
  });
}

TEST(WireFormat, DecidesTheBytesThatTravel) {
  constexpr size_t kCount = 2 << 20;
  TappedPair pair;
  const auto bytes_per_element = [&](DataType type, WireFormat wire) {
    const uint64_t before = pair.Bytes();
    pair.team.Run([&](Manager& manager, int) {
      Values gradient(type, kCount);
      GradientSync sync(manager, {.wire = wire});
      sync.Add("gradient", gradient.tensor());
      Begin(manager);
      ASSERT_TRUE(Require(sync.Commit()));
    });
    // Each of the two sends its whole size. The fixed costs come to less than a sixteenth.
    const uint64_t sixteenths = (pair.Bytes() - before) * 16 / (2 * kCount);
    return static_cast<double>(sixteenths) / 16;
  };
  EXPECT_EQ(bytes_per_element(DataType::kFloat32, WireFormat::kWiden), 4);
  EXPECT_EQ(bytes_per_element(DataType::kFloat32, WireFormat::kCompress), 2);
  EXPECT_EQ(bytes_per_element(DataType::kBFloat16, WireFormat::kWiden), 4);
  EXPECT_EQ(bytes_per_element(DataType::kBFloat16, WireFormat::kNative), 2);
  EXPECT_EQ(bytes_per_element(DataType::kFloat32, WireFormat::kInt8), 1);
  EXPECT_EQ(bytes_per_element(DataType::kBFloat16, WireFormat::kInt4), 0.5);
}

TEST(Overlap, AFullBucketTravelsBeforeCommit) {
  constexpr size_t kBytes = 1 << 20;
  TappedPair pair;
  pair.team.Run([&](Manager& manager, int replica) {
    std::vector<float> early(kBytes / sizeof(float), static_cast<float>(replica));
    std::vector<float> late(4);
    GradientSync sync(manager, {.bucket_bytes = kBytes});
    sync.Add("early", Tensor(early));
    sync.Add("late", Tensor(late));
    Begin(manager);
    sync.Ready("early");
    Await("the first bucket to travel", [&] { return pair.Bytes() >= 2 * kBytes; });
    std::ranges::fill(late, 10 * replica);
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_EQ(std::ranges::count(early, 0.5F), early.size());
    EXPECT_THAT(late, Each(5));
  });
}

TEST(Overlap, GradientsMayBecomeReadyInAnyOrderOnAnyThreadAmongOtherCollectives) {
  Lab(3).Run([](Manager& manager, int replica) {
    std::array<double, 6> gradients{};
    GradientSync sync(manager, {.op = ReduceOp::kSum, .bucket_bytes = 1});
    for (int i = 0; i < 6; ++i) sync.Add(std::to_string(i), Tensor(&gradients[i], 1));
    Begin(manager);
    int32_t own = 1;
    if (replica == 0) {
      EXPECT_OK(manager.Allreduce(Tensor(&own, 1)).Wait());
    }
    {
      std::vector<std::jthread> hooks;
      for (int turn = 0; turn < 6; ++turn) {
        hooks.emplace_back([&, i = (2 * replica + 5 * turn) % 6] {
          gradients[i] = i * std::pow(10, replica);
          sync.Ready(std::to_string(i));
        });
      }
    }
    if (replica != 0) {
      EXPECT_OK(manager.Allreduce(Tensor(&own, 1)).Wait());
    }
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_THAT(gradients, ElementsAre(0, 111, 222, 333, 444, 555));
    EXPECT_EQ(own, 3);
  });
}

TEST(MissingGradients, ExpertsThatSomeUseAreAveragedAndOneThatNoneUsesIsSkipped) {
  Lab(2).Run([](Manager& manager, int replica) {
    const std::array<std::string, 3> names = {"A", "B", "C"};
    std::array<double, 3> gradients{};
    GradientSync sync(manager);
    for (int i = 0; i < 3; ++i) sync.Add(names[i], Tensor(&gradients[i], 1));
    Begin(manager);
    gradients.fill(kNan);
    gradients[replica] = replica == 0 ? 6 : 10;
    sync.Unused(names[1 - replica]);
    sync.Unused("C");
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_THAT(gradients, ElementsAre(3, 5, 0));
    EXPECT_TRUE(sync.used("A") && sync.used("B"));
    EXPECT_FALSE(sync.used("C"));

    // Use is decided afresh in each step.
    Begin(manager);
    EXPECT_FALSE(sync.used("A"));
    sync.Unused("A");
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_FALSE(sync.used("A"));
    EXPECT_TRUE(sync.used("C"));
  });
}

TEST(MissingGradients, OneFromTheFirstMicroBatchOnlyIsReducedWithTheRest) {
  Lab(2, {.batches_per_replica = 3}).Run([](Manager& manager, int) {
    double once = 0;
    double always = 0;
    GradientSync sync(manager);
    sync.Add("once", Tensor(&once, 1));
    sync.Add("always", Tensor(&always, 1));
    Begin(manager);
    const std::vector<int64_t> batches = sync.batches();
    once = static_cast<double>(100 + batches.at(0));
    for (const int64_t batch : batches) always += static_cast<double>(batch);
    sync.Ready("always");
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_EQ(once, (100 + 103) / 6.0);
    EXPECT_EQ(always, 2.5);
    EXPECT_TRUE(sync.used("once"));
  });
}

TEST(TiedWeights, AreReducedOnceAndCountOnceInTheNorm) {
  Lab(2).Run([](Manager& manager, int replica) {
    std::array<double, 2> shared{};
    GradientSync sync(manager);
    sync.Add("embedding", Tensor(shared));
    Begin(manager);
    shared[0] += 2 + 2 * replica;  // As the output layer.
    shared[1] += 1;
    shared[1] += 6 * replica;  // As the embedding.
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_THAT(shared, ElementsAre(3, 4));
    EXPECT_EQ(Require(sync.Norm()), 5);
  });
}

TEST(Weights, GiveTheMeanOverTokensBeforeAndAfterAReplicaIsLost) {
  Lab(3, {.min_replicas = 1}).Run([](Manager& manager, int replica) {
    Assemble(manager, 3);
    double gradient = 0;
    GradientSync sync(manager);
    sync.Add("gradient", Tensor(&gradient, 1));
    // Token t, counted from 1 through the replicas, has the gradient t.
    const int first = replica == 0 ? 1 : 11;
    const int tokens = std::array{10, 100, 0}[replica];
    const auto mean = [&] {
      gradient = 0;
      for (int token = first; token < first + tokens; ++token) gradient += token;
      sync.AddWeight(tokens);
      EXPECT_TRUE(Require(sync.Commit()));
      return gradient;
    };
    EXPECT_EQ(mean(), 55.5);
    Begin(manager);
    if (replica == 1) return manager.Close();
    EXPECT_EQ(mean(), 5.5);
    Begin(manager);
    if (replica == 0) return manager.Close();
    EXPECT_EQ(mean(), 0) << "no tokens at all must not give 0/0";
  });
}

TEST(Weights, FollowUnevenSharesAndIgnoreAReplicaWithNoBatch) {
  for (const int global_batches : {2, 4}) {
    Lab(3, {.global_batches = global_batches}).Run([&](Manager& manager, int) {
      double gradient = kNan;
      GradientSync sync(manager);
      sync.Add("gradient", Tensor(&gradient, 1));
      Begin(manager);
      if (!sync.batches().empty()) gradient = 0;
      for (const int64_t batch : sync.batches()) gradient += std::pow(10, batch);
      ASSERT_TRUE(Require(sync.Commit()));
      EXPECT_EQ(gradient, global_batches == 2 ? 11 / 2.0 : 1111 / 4.0);
    });
  }
}

class Misuse : public ::testing::Test {
 protected:
  // Runs a step in which `mistake` is made, and returns Commit's status.
  absl::Status Try(const std::function<void(GradientSync&)>& mistake,
                   const GradientSyncOptions& options = {}) {
    GradientSync sync(manager_, options);
    sync.Add("first", Tensor(memory_).Slice(0, 2));
    Begin(manager_);
    mistake(sync);
    absl::Status status = sync.Commit().status();
    EXPECT_EQ(manager_.step(), 0);
    return status;
  }

  Lab lab_{1, {.max_retries = 100}};
  Manager& manager_ = lab_.team.at(0);
  std::array<float, 4> memory_{};
};

TEST_F(Misuse, AGradientThatFitsNoBucketIsRefusedByName) {
  const auto add = [&](const std::string& name, Tensor tensor) {
    return Try([&](GradientSync& sync) { sync.Add(name, tensor); });
  };
  const auto refused = [](const char* text) { return Fails(StatusCode::kInvalidArgument, text); };
  std::array<int32_t, 2> integers{};
  EXPECT_THAT(add("counts", Tensor(integers)), refused("\"counts\": its type is int32"));
  EXPECT_THAT(add("null", Tensor(nullptr, 2, DataType::kFloat32)), refused("\"null\""));
  EXPECT_THAT(add("gpu", Tensor(&memory_[2], 2, DataType::kFloat32, {Device::Kind::kCuda})),
              refused("\"gpu\""));
  EXPECT_THAT(add("first", Tensor(&memory_[2], 2)), refused("\"first\" was added twice"));
  EXPECT_THAT(add("", Tensor(&memory_[2], 2)), refused("names of 1 to"));
  EXPECT_THAT(add("tied", Tensor(&memory_[1], 2)), refused("\"first\" and \"tied\" share memory"));
}

TEST_F(Misuse, BadOptionsAreNamed) {
  const auto with = [&](const GradientSyncOptions& options) {
    return Try([](GradientSync&) {}, options);
  };
  EXPECT_THAT(with({.op = ReduceOp::kMax}), Fails(StatusCode::kInvalidArgument, "op must"));
  EXPECT_THAT(with({.predivide = 0}), Fails(StatusCode::kInvalidArgument, "predivide"));
  EXPECT_THAT(with({.predivide = kNan}), Fails(StatusCode::kInvalidArgument, "predivide"));
  EXPECT_THAT(with({.bucket_bytes = 0}), Fails(StatusCode::kInvalidArgument, "bucket_bytes"));
}

TEST_F(Misuse, BadCallsVetoTheStep) {
  EXPECT_THAT(Try([](GradientSync& sync) { sync.Ready("other"); }),
              Fails(StatusCode::kInvalidArgument, "no gradient \"other\""));
  EXPECT_THAT(Try([](GradientSync& sync) { sync.Ready("first"), sync.Unused("first"); }),
              Fails(StatusCode::kFailedPrecondition, "twice in one step"));
  EXPECT_THAT(Try([](GradientSync& sync) { sync.Ready("first"), sync.Add("late", Tensor()); }),
              Fails(StatusCode::kFailedPrecondition, "\"late\" was added after"));
  for (const double weight : {-1.0, kNan, kInfinity}) {
    EXPECT_THAT(Try([&](GradientSync& sync) { sync.AddWeight(weight); }),
                Fails(StatusCode::kInvalidArgument, "a weight is"));
  }
}

TEST_F(Misuse, ABadCallCostsOneStepButAGradientThatWasLeftOutCostsAll) {
  GradientSync sync(manager_);
  sync.Ready("between steps");
  Begin(manager_);
  EXPECT_THAT(sync.Commit(), Fails(StatusCode::kFailedPrecondition, "outside a step"));
  Begin(manager_);
  EXPECT_TRUE(Require(sync.Commit()));
  sync.Add("null", Tensor(nullptr, 2, DataType::kFloat32));
  for (int attempt = 0; attempt < 2; ++attempt) {
    Begin(manager_);
    EXPECT_THAT(sync.Commit(), Fails(StatusCode::kInvalidArgument, "\"null\""));
  }
}

TEST_F(Misuse, CallsOutOfOrderChangeNothing) {
  GradientSync sync(manager_);
  EXPECT_THAT(sync.batches(), IsEmpty());
  EXPECT_THAT(sync.Commit(), Fails(StatusCode::kFailedPrecondition, "call StartStep first"));
  Begin(manager_);
  EXPECT_THAT(sync.Norm(), Fails(StatusCode::kFailedPrecondition, "after a true Commit"));
  EXPECT_THAT(manager_.ShouldCommit(), Fails(StatusCode::kFailedPrecondition, "not been reduced"));
  EXPECT_TRUE(Require(sync.Commit()));
  EXPECT_EQ(Require(sync.Norm()), 0);
}

TEST_F(Misuse, AManagerTakesOneGradientSyncAtATime) {
  GradientSync first(manager_);
  EXPECT_THAT(Try([](GradientSync&) {}), Fails(StatusCode::kFailedPrecondition, "already has"));
  Begin(manager_);
  EXPECT_THAT(manager_.ShouldCommit(), Fails(StatusCode::kFailedPrecondition, "not been reduced"));
  EXPECT_TRUE(Require(first.Commit()));
}

TEST_F(Misuse, DestroyingItInTheMiddleOfAReductionVetoesTheStep) {
  Begin(manager_);
  {
    GradientSync sync(manager_);
    sync.Add("first", Tensor(memory_));
    sync.Ready("first");
  }
  EXPECT_FALSE(Require(manager_.ShouldCommit()));
  EXPECT_THAT(manager_.last_error(), ::testing::HasSubstr("destroyed"));
}

}  // namespace
}  // namespace lightship::test
