// Replicas whose ranks each own a shard.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "tests/gradients/lab.h"
#include "tests/gradients/traffic.h"
#include "tests/support/heal_modes.h"

namespace lightship::test {
namespace {

using ::testing::Each;

class Accumulation : public ::testing::Test {
 protected:
  static constexpr size_t kShardCount = 1 << 17;
  static constexpr uint64_t kShardBytes = kShardCount * sizeof(float);

  struct Rank {
    explicit Rank(Manager& manager) : sync(manager) { sync.Add("shard", Tensor(shard)); }
    std::vector<float> shard = std::vector<float>(kShardCount);
    GradientSync sync;
  };

  struct Bytes {
    uint64_t inside = 0;
    uint64_t across = 0;
  };

  Accumulation() {
    for (int i = 0; i < 4; ++i)
      ranks_.push_back(std::make_unique<Rank>(pair_.team.at(i / 2, i % 2)));
    // The first step makes the connections. Those inside a replica then carry a barrier.
    Step(1);
    const auto before = pair_.BytesByConnection();
    pair_.team.Run(
        [](Manager& manager, int) { ASSERT_OK(manager.replica_group().Barrier().Wait()); });
    for (const auto& [connection, bytes] : pair_.BytesByConnection()) {
      if (bytes > before.at(connection)) inside_.insert(connection);
    }
  }

  Bytes Step(int micro_batches) {
    auto before = pair_.BytesByConnection();
    pair_.team.Run([&](Manager& manager, int replica) {
      const int index = 2 * replica + manager.rank();
      Rank& rank = *ranks_[index];
      std::vector<float> whole(2 * kShardCount, static_cast<float>(1 + index));
      std::vector<float> part(kShardCount);
      Begin(manager);
      std::ranges::fill(rank.shard, 0);
      for (int i = 0; i < micro_batches; ++i) {
        ASSERT_OK(manager.replica_group().ReduceScatter(Tensor(part), Tensor(whole)).Wait());
        std::ranges::transform(rank.shard, part, rank.shard.begin(), std::plus());
      }
      ASSERT_TRUE(Require(rank.sync.Commit()));
      EXPECT_EQ(std::ranges::count(rank.shard, 5 * micro_batches), kShardCount);
    });
    Bytes sent;
    for (const auto& [connection, bytes] : pair_.BytesByConnection()) {
      (inside_.contains(connection) ? sent.inside : sent.across) += bytes - before[connection];
    }
    return sent;
  }

  TappedPair pair_{2};
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::set<TappedPair::Connection> inside_;
};

TEST_F(Accumulation, SendsTheSameBytesAcrossReplicasForOneAndFourMicroBatches) {
  const Bytes one = Step(1);
  const Bytes four = Step(4);
  // Either step may cross the end of a slice, which adds two bytes for each of the four ranks.
  EXPECT_NEAR(four.across, one.across, 8);
  // In a group of two, each of the four ranks sends one shard's worth in either collective.
  EXPECT_EQ(one.across / kShardBytes, 4);
  EXPECT_EQ(one.inside / kShardBytes, 4);
  EXPECT_EQ(four.inside / kShardBytes, 16);
  RecordProperty("bytes_across", std::to_string(one.across));
}

TEST(Shards, ShareOneDivisorThatAddsUpTheWeightsOfAllRanks) {
  Lab(2, {.ranks_per_replica = 2}).Run([](Manager& manager, int replica) {
    double gradient = 111 * (1 + manager.rank());
    GradientSync sync(manager);
    sync.Add("gradient", Tensor(&gradient, 1));
    Begin(manager);
    // One rank has no tokens, and does not say so.
    const int tokens = std::array{1, 10, 100, 0}[2 * replica + manager.rank()];
    if (tokens > 0) sync.AddWeight(tokens);
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_EQ(gradient, 2 * (1 + manager.rank()));
  });
}

TEST(Shards, MustAllAskForTheirBatchesIfOneDoes) {
  Lab(1, {.ranks_per_replica = 2, .batches_per_replica = 3}).Run([](Manager& manager, int) {
    double gradient = 1;
    GradientSync sync(manager);
    sync.Add("gradient", Tensor(&gradient, 1));
    Begin(manager);
    if (manager.rank() == 0) {
      EXPECT_EQ(sync.batches().size(), 3);
    }
    const absl::StatusOr<bool> verdict = sync.Commit();
    // The sibling's veto may end the step before this rank has seen the fault for itself.
    EXPECT_FALSE(verdict.value_or(false));
    EXPECT_THAT(manager.last_error(), ::testing::HasSubstr("only some of the replica's ranks"));
  });
}

TEST(Shards, AreReducedOnlyOnceAReduceScatterThatNobodyWaitedForHasFilledThem) {
  Lab(2, {.ranks_per_replica = 2}).Run([](Manager& manager, int replica) {
    std::vector<double> whole(2, 1 + 2 * replica + manager.rank());
    std::vector<double> shard(1);
    GradientSync sync(manager);
    sync.Add("shard", Tensor(shard));
    Begin(manager);
    const Work running = manager.replica_group().ReduceScatter(Tensor(shard), Tensor(whole));
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_THAT(shard, Each(5));
  });
}

TEST(Shards, AllSkipTheUpdateWhenOneHoldsAnInfinity) {
  Lab(2, {.ranks_per_replica = 2, .audit_every = 1}).Run([](Manager& manager, int replica) {
    double weight = 0;
    double gradient = 0;
    manager.RegisterState("weight", Tensor(&weight, 1));
    GradientSync sync(manager);
    sync.Add("weight", Tensor(&gradient, 1));
    for (int step = 0; step < 4; ++step) {
      Begin(manager);
      const bool overflows = step == 1 && replica == 1 && manager.rank() == 0;
      gradient = overflows ? std::numeric_limits<double>::infinity()
                           : std::pow(10, step) * (2 * replica + manager.rank());
      ASSERT_TRUE(Require(sync.Commit()));
      if (std::isfinite(Require(sync.ClipNorm(1e6)))) weight += gradient;
    }
    EXPECT_EQ(weight, 1101 * (1 + manager.rank()));
  });
}

// Some rows of the Model's weights, split by rows over two ranks. The first gets the odd one.
class Parameter {
 public:
  static constexpr size_t kColumns = 3;

  Parameter(Manager& manager, GradientSync& sync, const std::string& name, size_t first_row,
            size_t rows, std::span<const double> initial)
      : group_(manager.replica_group()),
        offset_(first_row * kColumns),
        count_(rows * kColumns),
        chunk_((rows + 1) / 2 * kColumns) {
    const std::span<const double> own = Own(initial);
    shard.assign(own.begin(), own.end());
    gradient.resize(shard.size());
    manager.RegisterState(name, Tensor(shard));
    sync.Add(name, Tensor(gradient));
  }

  std::span<const double> Own(std::span<const double> all) const {
    const size_t start = group_.rank() * chunk_;
    return all.subspan(offset_ + start, std::min(chunk_, count_ - start));
  }

  void GatherInto(std::span<double> all) {
    std::vector<double> padded = shard;
    padded.resize(chunk_);
    std::vector<double> whole(2 * chunk_);
    group_.Allgather(Tensor(whole), Tensor(padded)).Wait().IgnoreError();
    std::ranges::copy(std::span(whole).first(count_), all.subspan(offset_).begin());
  }

  void AddGradient(std::span<const double> all) {
    std::vector<double> whole(2 * chunk_);
    std::ranges::copy(all.subspan(offset_, count_), whole.begin());
    std::vector<double> part(chunk_);
    group_.ReduceScatter(Tensor(part), Tensor(whole)).Wait().IgnoreError();
    std::ranges::transform(gradient, part, gradient.begin(), std::plus());
  }

  std::vector<double> shard;
  std::vector<double> gradient;

 private:
  ProcessGroup& group_;
  size_t offset_;
  size_t count_;
  size_t chunk_;
};

class UnevenShards : public ::testing::TestWithParam<HealMode> {
 protected:
  static constexpr int kBatches = 3;
  static constexpr double kMaxNorm = 0.9;
  static constexpr Model kModel = {.shard_size = 3 * Parameter::kColumns, .ranks = 2};

  static void Compute(GradientSync& sync, std::span<Parameter> parameters, int rank) {
    for (Parameter& parameter : parameters) std::ranges::fill(parameter.gradient, 0);
    for (const int64_t batch : sync.batches()) {
      std::vector<double> weights(2 * kModel.shard_size);
      for (Parameter& parameter : parameters) parameter.GatherInto(weights);
      std::vector<double> gradient(weights.size());
      kModel.Accumulate(weights, batch, rank, gradient);
      for (Parameter& parameter : parameters) parameter.AddGradient(gradient);
    }
  }

  static std::vector<double> SingleProcess(int64_t steps) {
    std::vector<double> weights = kModel.InitialWeights(0);
    int clipped = 0;
    for (int64_t step = 0; step < steps; ++step) {
      std::vector<double> gradient = MeanGradient(kModel, weights, GlobalBatches(step, kBatches));
      double norm = 0;
      for (const double element : gradient) norm = std::hypot(norm, element);
      for (double& element : gradient) element *= std::min(1.0, kMaxNorm / norm);
      clipped += norm > kMaxNorm ? 1 : 0;
      Model::Descend(gradient, weights);
    }
    EXPECT_GT(clipped, 0);
    return weights;
  }
};
INSTANTIATE_IN_BOTH_HEAL_MODES(UnevenShards);

TEST_P(UnevenShards, OfOneAndFiveRowsTrainLikeOneProcessThroughAKillAndAHeal) {
  Lab lab(
      3,
      {.ranks_per_replica = 2, .min_replicas = 1, .global_batches = kBatches, .heal = GetParam()});
  lab.Run([&](Manager& manager, int replica) {
    GradientSync sync(manager);
    const std::vector<double> initial = kModel.InitialWeights(replica == 2 ? 1 : 0);
    std::array parameters = {Parameter(manager, sync, "bias", 0, 1, initial),
                             Parameter(manager, sync, "matrix", 1, 5, initial)};
    EXPECT_EQ(parameters[0].shard.empty(), manager.rank() == 1);
    if (replica == 2) lab.lighthouse.AwaitEvent(LocalLighthouse::Kind::kLost);

    // a does three steps with b, which loses one rank in the next, and then three with c.
    for (int together = 0; together < (replica == 0 ? 6 : 3) || replica == 1;) {
      Begin(manager);
      const bool doomed = replica == 1 && together == 3;
      if (doomed && manager.rank() == 1) return manager.Close();
      Compute(sync, parameters, manager.rank());
      if (doomed) return manager.Close();
      if (!Require(sync.Commit())) continue;
      Require(sync.ClipNorm(kMaxNorm));
      for (Parameter& parameter : parameters) Model::Descend(parameter.gradient, parameter.shard);
      if (manager.num_participants() == 2) ++together;
      // Until its sibling has applied the step, the death of a rank would break their norm.
      if (replica == 1) manager.replica_group().Barrier().Wait().IgnoreError();
    }

    const std::vector<double> expected = SingleProcess(manager.step());
    for (const Parameter& parameter : parameters) {
      EXPECT_LT(RelativeError(parameter.shard, parameter.Own(expected)), kTolerance);
    }
  });
}

}  // namespace
}  // namespace lightship::test
