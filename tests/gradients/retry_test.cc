// What a lost replica or a veto does to the batches, the gradients and the metrics.

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/gradients/lab.h"
#include "tests/gradients/traffic.h"
#include "tests/support/heal_modes.h"

namespace lightship::test {
namespace {

using Kind = Note::Kind;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;

TEST(LostReplica, CostsTheSurvivorsNothingAndItsBatchesComeNext) {
  Journal journal;
  int64_t step = 0;
  std::vector<int64_t> orphans;
  Lab(3, {.min_replicas = 2, .batches_per_replica = 2}).Run([&](Manager& manager, int replica) {
    Learner learner(manager, journal);
    learner.Assemble(3);
    learner.Compute();
    if (replica == 1) {
      step = manager.step();
      orphans = manager.batches();
      return manager.Close();
    }
    EXPECT_TRUE(learner.Commit());
    EXPECT_EQ(manager.last_error(), "");
    learner.Train(2);
  });
  EXPECT_EQ(journal.batches(step).size(), 4);
  EXPECT_THAT(journal.batches(step + 1), IsSupersetOf(orphans));
  EXPECT_EQ(journal.Count(Kind::kRetried), 2);
  EXPECT_EQ(journal.Wasted("a") + journal.Wasted("c"), 0);
  journal.Check();
}

TEST(LostReplica, IsMadeUpForAfterAFalseOnAllAlike) {
  // The one missing batch goes to one survivor, and the other must hear false too.
  Journal journal(1, 3);
  std::atomic<size_t> made_up = 0;
  Lab(3, {.min_replicas = 2, .global_batches = 3}).Run([&](Manager& manager, int replica) {
    Learner learner(manager, journal);
    learner.Assemble(3);
    if (replica == 1) return manager.Close();
    learner.Compute();
    EXPECT_FALSE(learner.Commit());
    EXPECT_THAT(learner.gradient(), Each(0));
    Begin(manager);
    made_up += learner.sync().batches().size();
    EXPECT_EQ(manager.batches().size(), 1 + learner.sync().batches().size());
    learner.Compute();
    EXPECT_TRUE(learner.Commit());
    learner.Train(2);
  });
  EXPECT_EQ(made_up, 1);
  EXPECT_EQ(journal.Wasted("a") + journal.Wasted("c"), 0);
  journal.Check();
}

TEST(LostReplica, DuringAMakeUpLosesNeitherPassOfTheSurvivor) {
  Journal journal(1, 7);
  Lab(3, {.min_replicas = 1, .global_batches = 7}).Run([&](Manager& manager, int replica) {
    Learner learner(manager, journal);
    learner.Assemble(3);
    for (int pass = 0; pass < 2; ++pass) {
      learner.Compute();
      if (pass == replica) return manager.Close();
      EXPECT_FALSE(learner.Commit());
      Begin(manager);
    }
    learner.Compute();
    EXPECT_TRUE(learner.Commit());
  });
  EXPECT_EQ(journal.Wasted("c"), 0);
  journal.Check();
}

TEST(LostReplica, LeavesTheKeptGradientsUnroundedByTheWire) {
  Lab(2, {.min_replicas = 1, .global_batches = 2}).Run([](Manager& manager, int replica) {
    Assemble(manager, 2);
    if (replica == 1) return manager.Close();
    float gradient = 256 + 1;  // bf16 would make it 256.
    double late = 0;
    GradientSync sync(manager, {.predivide = 4, .wire = WireFormat::kCompress});
    sync.Add("gradient", Tensor(&gradient, 1));
    sync.batches();
    sync.AddWeight(3);
    ASSERT_FALSE(Require(sync.Commit()));
    sync.Add("late", Tensor(&late, 1));  // What is kept survives a new layout too.
    Begin(manager);
    ASSERT_EQ(sync.batches().size(), 1);
    gradient = -256;
    late = 8;
    sync.AddWeight(1);
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_EQ(gradient, 0.25);
    EXPECT_EQ(late, 2);
  });
}

TEST(LostReplica, IsMadeUpForInOtherMemoryAndAnotherOrder) {
  Lab(2, {.min_replicas = 1, .global_batches = 2}).Run([](Manager& manager, int replica) {
    Assemble(manager, 2);
    if (replica == 1) return manager.Close();
    GradientSync sync(manager);
    const auto pass = [&](const std::vector<std::string>& names, std::vector<double>& memory) {
      sync.Clear();
      for (const std::string& name : names) sync.Add(name, 1, DataType::kFloat64);
      EXPECT_EQ(sync.batches().size(), 1);
      for (size_t i = 0; i < names.size(); ++i) sync.Rebind(names[i], Tensor(&memory[i], 1));
      return Require(sync.Commit());
    };
    std::vector<double> first = {2, 20};
    ASSERT_FALSE(pass({"x", "y"}, first));
    Begin(manager);
    std::vector<double> second = {400, 4};
    ASSERT_TRUE(pass({"y", "x"}, second));
    EXPECT_THAT(second, ElementsAre(210, 3));

    Begin(manager);
    EXPECT_THAT(sync.Commit(), Fails(absl::StatusCode::kFailedPrecondition, "call Rebind first"));
    EXPECT_THAT(second, ElementsAre(210, 3)) << "that memory was lent for one step only";
  });
}

TEST(LostReplica, MakesALoopOverTheWholeShareStartAgainWithoutCountingTwice) {
  Lab(2, {.min_replicas = 1, .global_batches = 4}).Run([](Manager& manager, int replica) {
    Assemble(manager, 2);
    if (replica == 1) return manager.Close();
    double gradient = 0;
    GradientSync sync(manager, {.op = ReduceOp::kSum});
    sync.Add("gradient", Tensor(&gradient, 1));
    for (const bool commits : {false, true}) {
      if (commits) Begin(manager);
      gradient += static_cast<double>(manager.batches().size());
      manager.Record("batches", gradient, ReduceOp::kSum);
      ASSERT_EQ(Require(sync.Commit()), commits);
    }
    EXPECT_EQ(gradient, 4);
    EXPECT_EQ(manager.metrics().at("batches"), 4);
  });
}

TEST(BrokenLink, HalfWayThroughABucketIsRetriedFromUnspoiledGradients) {
  constexpr size_t kCount = 1 << 20;
  TappedPair pair;
  const std::array proxies = {&pair.proxied_ports.proxy("a"), &pair.proxied_ports.proxy("b")};
  for (TcpProxy* proxy : proxies) {
    proxy->StallAfter(TcpProxy::Direction::kToTarget, kCount * sizeof(float) / 2);
  }
  const auto breaker = std::async(std::launch::async, [&] {
    Await("the bucket to stall", [&] { return std::ranges::any_of(proxies, &TcpProxy::stalled); });
    for (TcpProxy* proxy : proxies) proxy->Reset();
    for (TcpProxy* proxy : proxies) proxy->Restore();
  });
  pair.team.Run([&](Manager& manager, int replica) {
    std::vector<float> gradient(kCount, replica == 0 ? 1 : 5);
    GradientSync sync(manager);
    sync.Add("gradient", Tensor(gradient));
    Begin(manager);
    const int64_t epoch = manager.epoch();
    ASSERT_TRUE(Require(sync.Commit()));
    EXPECT_GT(manager.epoch(), epoch);
    EXPECT_EQ(std::ranges::count(gradient, 3), kCount);
  });
}

// Replica b throws after the first of its three micro-batches, and then ends the step.
void ExpectOnlyTheVetoerToRepeat(const std::function<bool(Manager&, Learner&)>& end_step) {
  Journal journal(2);
  Lab(2, {.ranks_per_replica = 2, .batches_per_replica = 3})
      .Run([&](Manager& manager, int replica) {
        Learner learner(manager, journal);
        Begin(manager);
        try {
          learner.Compute([&] {
            if (replica == 1) throw std::length_error("out of memory");
          });
          EXPECT_FALSE(learner.Commit());
        } catch (const std::length_error& error) {
          manager.ReportError(error.what());
          EXPECT_FALSE(end_step(manager, learner));
        }
        EXPECT_THAT(manager.last_error(), HasSubstr("vetoed: out of memory"));
        Begin(manager);
        EXPECT_EQ(learner.sync().batches().size(), replica == 1 ? 3 : 0);
        learner.Compute();
        EXPECT_TRUE(learner.Commit());
        learner.Train(1);
      });
  EXPECT_EQ(journal.Wasted("a"), 0);
  EXPECT_EQ(journal.Wasted("b"), 2) << "one batch on each rank";
  journal.Check();
}

TEST(Veto, AfterAThrowLeavesNothingOfTheHalfDoneStep) {
  ExpectOnlyTheVetoerToRepeat([](Manager&, Learner& learner) { return learner.Commit(); });
}

TEST(Veto, MayAlsoBeEndedByShouldCommit) {
  ExpectOnlyTheVetoerToRepeat(
      [](Manager& manager, Learner&) { return Require(manager.ShouldCommit()); });
}

TEST(Veto, ByOneRankHasItsWholeReplicaComputeAgain) {
  Journal journal(2, 4);
  Lab(2, {.ranks_per_replica = 2, .global_batches = 4}).Run([&](Manager& manager, int replica) {
    Learner learner(manager, journal);
    Begin(manager);
    learner.Compute();
    if (replica == 1 && manager.rank() == 1) manager.ReportError("bad data");
    EXPECT_FALSE(learner.Commit());
    Begin(manager);
    EXPECT_EQ(learner.sync().batches().size(), replica == 1 ? 2 : 0);
    learner.FinishStep();
  });
  EXPECT_EQ(journal.Wasted("a"), 0);
  journal.Check();
}

// Replica a keeps its gradients for the second attempt, which ends with no call to GradientSync.
TEST(Veto, KeptGradientsEndWithTheAttemptThatTheyWereKeptFor) {
  Journal journal;
  Lab(2, {.batches_per_replica = 3}).Run([&](Manager& manager, int replica) {
    Learner learner(manager, journal);
    Begin(manager);
    learner.Compute();
    if (replica == 1) manager.ReportError("bad data");
    EXPECT_FALSE(learner.Commit());
    Begin(manager);
    manager.ReportError("given up at once");
    EXPECT_FALSE(Require(manager.ShouldCommit()));
    Begin(manager);
    EXPECT_EQ(learner.sync().batches().size(), 3);
    learner.FinishStep();
  });
  journal.Check();
}

TEST(Veto, OfAStepThatHealsLeavesOutWhatTheJoinerRecordedMeanwhile) {
  Lab lab(2, {.min_replicas = 1, .heal = HealMode::kOverlapped});
  std::atomic<bool> healed = false;
  lab.Run([&](Manager& manager, int replica) {
    GradientSync sync(manager);
    if (replica == 1) lab.AwaitStep(1);
    do {
      Begin(manager);
      for (size_t i = sync.batches().size(); i > 0; --i) manager.Record("loss", 0.5);
      if (!manager.contributing()) {
        manager.Record("loss", 99);
        healed = true;
      } else if (manager.process_group().size() > manager.num_participants()) {
        Await("the heal", [&] { return healed.load(); });
        manager.ReportError("not now");
      }
    } while (!Require(sync.Commit()) || manager.num_participants() < 2);
    EXPECT_EQ(manager.metrics().at("loss"), 0.5);
  });
}

TEST(Checkpoint, CarriesTheBatchesThatALostReplicaLeftBehind) {
  Journal journal;
  std::string progress;
  std::vector<double> weights;
  int64_t step = 0;
  std::vector<int64_t> orphans;
  Lab(3, {.min_replicas = 2, .batches_per_replica = 2}).Run([&](Manager& manager, int) {
    Learner learner(manager, journal);
    learner.Assemble(3);
    if (manager.process_group().rank() == 1) {  // Its batches lie between the others'.
      orphans = manager.batches();
      return manager.Close();
    }
    learner.FinishStep();
    if (manager.is_primary()) {
      progress = manager.SaveProgress();
      weights = learner.shard();
      step = manager.step();
    }
    learner.Train(3);
  });

  // Another lighthouse, number of replicas and share, and only one replica has the checkpoint.
  journal.RollBack(step);
  Lab(2, {.batches_per_replica = 3}).Run([&](Manager& manager, int replica) {
    Learner learner(manager, journal, /*seed=*/1);
    if (replica == 1) {
      std::ranges::copy(weights, learner.shard().begin());
      ASSERT_OK(manager.RestoreProgress(progress));
    }
    learner.Train(3);
  });
  EXPECT_EQ(journal.steps(), step + 3);
  EXPECT_THAT(journal.batches(step), IsSupersetOf(orphans));
  journal.Check();
}

class Churn : public ::testing::TestWithParam<HealMode> {};
INSTANTIATE_IN_BOTH_HEAL_MODES(Churn);

TEST_P(Churn, LeavesAConstantLossConstantAndCountsEachBatchsMetricsOnce) {
  Lab lab(4, {.min_replicas = 2, .global_batches = 7, .heal = GetParam()});
  std::atomic<bool> shrunk = false;
  lab.Run([&](Manager& manager, int replica) {
    if (replica == 3) Await("the quorum to shrink", [&] { return shrunk.load(); });
    replica == 3 ? Begin(manager) : Assemble(manager, 3);
    GradientSync sync(manager);
    std::vector<int> sizes;
    for (;; Begin(manager)) {
      if (replica == 2 && !sizes.empty()) return manager.Close();
      for (const int64_t batch : sync.batches()) {
        manager.Record("loss", 0.7);
        manager.Record("batches", 1, ReduceOp::kSum);
        manager.Record("last", static_cast<double>(batch), ReduceOp::kMax);
      }
      if (!manager.contributing()) manager.Record("loss", 99);
      if (!Require(sync.Commit())) continue;
      EXPECT_EQ(manager.metrics(),
                (std::map<std::string, double>{
                    {"loss", 0.7}, {"batches", 7}, {"last", 7 * manager.step() - 1}}));
      const int size = manager.num_participants();
      if (sizes.empty() || sizes.back() != size) sizes.push_back(size);
      if (size == 2) shrunk = true;
      if (size == 3 && (replica == 3 || sizes.size() > 1)) break;
    }
    if (replica < 2) {
      EXPECT_THAT(sizes, ElementsAre(3, 2, 3));
    }
  });
}

TEST_P(Churn, PutsEachOfAThousandSamplesInExactlyOneStepOfAPass) {
  constexpr int kSamples = 1000;
  constexpr int kBatchSize = 4;
  constexpr int kBatchesEach = 2;
  constexpr int kReplicas = 8;
  // a stays to the end. The others come one after another, and each dies in its third step.
  Lab lab(kReplicas, {.min_replicas = 1, .batches_per_replica = kBatchesEach, .heal = GetParam()});
  std::atomic<int> deaths = 0;
  lab.Run([&](Manager& manager, int replica) {
    Await("its turn", [&] { return deaths >= replica - 1; });
    std::vector<float> seen(kSamples);
    std::vector<float> gradient(kSamples);
    manager.RegisterState("seen", Tensor(seen));
    GradientSync sync(manager, {.op = ReduceOp::kSum});
    sync.Add("seen", Tensor(gradient));
    if (replica == 1) lab.AwaitStep(1);
    int64_t used = 0;
    // How many steps a makes while another joins is up to the scheduler, so the samples go round.
    for (int steps = 0; deaths < kReplicas - 1 || used < kSamples; ++steps) {
      Begin(manager);
      std::ranges::fill(gradient, 0);
      for (const int64_t batch : sync.batches()) {
        for (int64_t i = batch * kBatchSize; i < (batch + 1) * kBatchSize; ++i) {
          ++gradient[i % kSamples];
        }
      }
      if (replica > 0 && steps == 2) {
        manager.Close();
        ++deaths;
        return;
      }
      if (!Require(sync.Commit())) continue;
      std::ranges::transform(seen, gradient, seen.begin(), std::plus());
      used += int64_t{kBatchSize} * kBatchesEach * manager.num_participants();
    }
    std::vector<float> expected(kSamples);
    for (int64_t i = 0; i < used; ++i) ++expected[i % kSamples];
    EXPECT_EQ(seen, expected);
  });
}

TEST_P(Churn, TrainsAParameterThatIsUnfrozenAtStep10AlsoOnALaterJoiner) {
  constexpr int kBatches = 4;
  constexpr size_t kBody = 5;
  const Model model;
  Lab lab(3, {.min_replicas = 2, .global_batches = kBatches, .heal = GetParam()});
  lab.Run([&](Manager& manager, int replica) {
    std::vector<double> weights = model.InitialWeights(replica == 2 ? 1 : 0);
    std::vector<double> gradient(weights.size());
    manager.RegisterState("weights", Tensor(weights));
    GradientSync sync(manager);
    sync.Add("body", Tensor(std::span(gradient).first(kBody)));
    if (replica == 2) lab.AwaitStep(12);
    size_t trained = kBody;
    for (int together = 0; together < 3;) {
      Begin(manager);
      if (manager.step() >= 10 && trained == kBody) {
        sync.Add("head", Tensor(std::span(gradient).subspan(kBody)));
        trained = weights.size();
      }
      std::ranges::fill(gradient, 0);
      for (const int64_t batch : sync.batches()) model.Accumulate(weights, batch, 0, gradient);
      ASSERT_TRUE(Require(sync.Commit())) << manager.last_error();
      Model::Descend(gradient, std::span(weights).first(trained));
      if (manager.num_participants() == 3) ++together;
    }

    std::vector<double> expected = model.InitialWeights(0);
    for (int64_t step = 0; step < manager.step(); ++step) {
      Model::Descend(MeanGradient(model, expected, GlobalBatches(step, kBatches)),
                     std::span(expected).first(step < 10 ? kBody : expected.size()));
    }
    EXPECT_LT(RelativeError(weights, expected), kTolerance);
  });
}

}  // namespace
}  // namespace lightship::test
