// What a trainer sees of its steps: batches, metrics, progress, state and the end.

#include <array>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "tests/client/fixture.h"
#include "tests/support/log_capture.h"

namespace lightship::test {
namespace {

using ::testing::Pair;
using ::testing::SizeIs;
using ::testing::UnorderedElementsAre;
using ::testing::UnorderedElementsAreArray;

std::vector<int64_t> Range(int64_t first, int64_t count) {
  std::vector<int64_t> range(count);
  std::iota(range.begin(), range.end(), first);
  return range;
}

class Batches : public WithLighthouse {
 protected:
  // Runs a step on three replicas, and returns each one's batches.
  static std::array<std::vector<int64_t>, 3> Shares(Team& team, bool veto = false) {
    std::array<std::vector<int64_t>, 3> shares;
    team.Run([&](Manager& manager, int replica) {
      EXPECT_THAT(manager.batches(), IsEmpty());
      Begin(manager);
      shares.at(replica) = manager.batches();
      if (veto) manager.ReportError("no");
      EXPECT_EQ(Require(manager.ShouldCommit()), !veto);
    });
    return shares;
  }

  static std::vector<int64_t> Joined(const std::array<std::vector<int64_t>, 3>& shares) {
    std::vector<int64_t> all;
    for (const auto& share : shares) all.insert(all.end(), share.begin(), share.end());
    return all;
  }
};

TEST_F(Batches, EachReplicaGetsItsNumberAndARefusedStepHandsThemOutAgain) {
  Team team(3, With({.batches_per_replica = 2}));
  EXPECT_THAT(Joined(Shares(team)), UnorderedElementsAreArray(Range(0, 6)));
  EXPECT_THAT(Joined(Shares(team, /*veto=*/true)), UnorderedElementsAreArray(Range(6, 6)));
  const auto shares = Shares(team);
  EXPECT_THAT(shares, Each(SizeIs(2)));
  EXPECT_THAT(Joined(shares), UnorderedElementsAreArray(Range(6, 6)));
}

TEST_F(Batches, GlobalBatchesAreSharedEvenly) {
  Team team(3, With({.global_batches = 7}));
  for (int64_t step = 0; step < 3; ++step) {
    const auto shares = Shares(team);
    EXPECT_THAT(shares, UnorderedElementsAre(SizeIs(3), SizeIs(2), SizeIs(2)));
    EXPECT_THAT(Joined(shares), UnorderedElementsAreArray(Range(7 * step, 7)));
  }
}

TEST_F(Batches, WithFewerGlobalBatchesThanReplicasOneGetsNone) {
  Team team(3, With({.global_batches = 2}));
  EXPECT_THAT(Joined(Shares(team)), UnorderedElementsAre(0, 1));
  EXPECT_THAT(Joined(Shares(team)), UnorderedElementsAre(2, 3));
}

using Metrics = WithLighthouse;

TEST_F(Metrics, AreReducedOverAllRanksAndCalls) {
  Team(2, With({.ranks_per_replica = 2})).Run([](Manager& manager, int replica) {
    const int own = 1 + 2 * replica + manager.rank();
    Begin(manager);
    manager.Record("loss", 10 * own, ReduceOp::kAverage, /*weight=*/own);
    manager.Record("tokens", own, ReduceOp::kSum);
    manager.Record("tokens", 100, ReduceOp::kSum);
    manager.Record("peak", own, ReduceOp::kMax);
    manager.Record("trough", own, ReduceOp::kMin);
    if (own == 3) manager.Record("rare", 7);
    EXPECT_THAT(manager.metrics(), IsEmpty());
    Commit(manager);
    EXPECT_THAT(manager.metrics(), ElementsAre(Pair("loss", 30), Pair("peak", 4), Pair("rare", 7),
                                               Pair("tokens", 410), Pair("trough", 1)));
  });
}

TEST_F(Metrics, OfARefusedStepAreDropped) {
  const auto manager = Connect();
  Begin(*manager);
  manager->Record("tokens", 5, ReduceOp::kSum);
  manager->ReportError("no");
  EXPECT_FALSE(Require(manager->ShouldCommit()));
  Begin(*manager);
  manager->Record("tokens", 2, ReduceOp::kSum);
  Commit(*manager);
  EXPECT_THAT(manager->metrics(), ElementsAre(Pair("tokens", 2)));
}

TEST_F(Metrics, BadOnesAreLoggedAndLeftOutAndTheStepCommits) {
  const LogCapture log;
  const auto manager = Connect();
  manager->Record("too early", 1);
  Begin(*manager);
  manager->Record("", 1);
  manager->Record("not \xff text", 1);
  manager->Record("negative weight", 1, ReduceOp::kAverage, -1);
  manager->Record("no weight", 1, ReduceOp::kAverage, std::numeric_limits<double>::quiet_NaN());
  manager->Record("no operation", 1, static_cast<ReduceOp>(99));
  for (int name = 0; name <= 32; ++name) manager->Record("metric " + std::to_string(name), name);
  Commit(*manager);
  EXPECT_THAT(manager->metrics(),
              AllOf(SizeIs(32), Each(Pair(HasSubstr("metric "), ::testing::_))));
  for (const char* name :
       {"too early", "negative weight", "no weight", "no operation", "metric 32"}) {
    EXPECT_THAT(log.Lines(name), SizeIs(1)) << name;
  }
}

using Progress = WithLighthouse;

TEST_F(Progress, ARestoredJobGoesOnWithTheNextStepAndBatch) {
  const auto first = Connect({.run_id = "first", .batches_per_replica = 3});
  RunSteps(*first, 4);
  const std::string saved = first->SaveProgress();

  const auto second = Connect({.run_id = "second", .batches_per_replica = 2});
  ASSERT_OK(second->RestoreProgress(saved));
  EXPECT_EQ(second->step(), 4);
  EXPECT_EQ(second->SaveProgress(), saved);
  Begin(*second);
  EXPECT_EQ(second->step(), 4);
  EXPECT_THAT(second->batches(), ElementsAre(12, 13));
}

TEST_F(Progress, LiveStateBeatsACheckpointFromFurtherOn) {
  const auto elsewhere = Connect({.job = "elsewhere"});
  RunSteps(*elsewhere, 50);

  Team team(2, With({.min_replicas = 1}));
  std::array weights = {1.0, 2.0};
  for (const int replica : {0, 1})
    team.at(replica).RegisterState("w", Tensor(&weights.at(replica), 1));
  RunSteps(team.at(0), 2);
  ASSERT_OK(team.at(1).RestoreProgress(elsewhere->SaveProgress()));
  std::array<int64_t, 2> steps{};
  team.Run([&](Manager& manager, int replica) {
    for (Begin(manager); manager.num_participants() < 2; Begin(manager)) Commit(manager);
    steps.at(replica) = manager.step();
  });
  EXPECT_EQ(steps[1], steps[0]);
  EXPECT_THAT(weights, Each(1.0));
}

TEST_F(Progress, ThatIsDamagedIsRefusedAndChangesNothing) {
  const auto source = Connect({.job = "source"});
  RunSteps(*source, 3);
  const std::string saved = source->SaveProgress();
  const auto manager = Connect();
  for (size_t i = 0; i < saved.size(); ++i) {
    std::string flipped = saved;
    flipped[i] ^= 1;
    EXPECT_THAT(manager->RestoreProgress(flipped), Fails(StatusCode::kDataLoss, "damaged"));
    EXPECT_THAT(manager->RestoreProgress(saved.substr(0, i)), Fails(StatusCode::kDataLoss, ""));
  }
  Begin(*manager);
  EXPECT_EQ(manager->step(), 0);
}

using RegisteredState = WithLighthouse;

TEST_F(RegisteredState, CallbacksCarryMetadataAndTensorsThatTheJoinerDidNotHave) {
  Team team(2, With({.min_replicas = 1}));
  struct Optimizer {
    std::string schedule;
    std::vector<float> momentum;
  };
  std::array<Optimizer, 2> optimizers = {{{"cosine", {1, 2, 3}}, {}}};
  for (const int replica : {0, 1}) {
    Optimizer& own = optimizers.at(replica);
    team.at(replica).RegisterState(
        "optimizer", [&own] { return State{own.schedule, {{"momentum", Tensor(own.momentum)}}}; },
        [&own](const State& state) {
          const Tensor& tensor = state.tensors.at(0).tensor;
          const auto* values = static_cast<const float*>(tensor.data());
          own = {state.metadata, {values, values + tensor.count()}};
          return absl::OkStatus();
        });
  }
  RunSteps(team.at(0), 1);
  team.Run([](Manager& manager, int) {
    do RunSteps(manager, 1);
    while (manager.num_participants() < 2);
  });
  EXPECT_EQ(optimizers[1].schedule, "cosine");
  EXPECT_THAT(optimizers[1].momentum, ElementsAre(1, 2, 3));
}

TEST_F(RegisteredState, TheAuditMendsAMinorityAndIgnoresWhatIsPerReplica) {
  Team(3, With({.audit_every = 5})).Run([](Manager& manager, int replica) {
    double weight = 0;
    double statistic = 0;
    manager.RegisterState("weight", Tensor(&weight, 1));
    manager.RegisterState("statistic", Tensor(&statistic, 1), {.replicated = false});
    std::vector<std::string> refusals;
    while (Require(manager.StartStep(/*until=*/12))) {
      statistic += replica;
      if (!Require(manager.ShouldCommit())) {
        refusals.push_back(manager.last_error());
        continue;
      }
      weight += manager.step() == 7 && replica == 1 ? 1.5 : 1;
    }
    EXPECT_EQ(weight, 12);
    EXPECT_THAT(refusals, ElementsAre(HasSubstr("the state of b differs")));
  });
}

TEST_F(RegisteredState, WithNoMajorityTheAuditFailsEveryRankAndNamesTheTensor) {
  Team(2, With({.audit_every = 5})).Run([](Manager& manager, int replica) {
    double bias = 0;
    double weight = 0;
    manager.RegisterState("bias", Tensor(&bias, 1));
    manager.RegisterState("weight", Tensor(&weight, 1));
    RunSteps(manager, 7);
    weight = replica;
    RunSteps(manager, 3);
    Begin(manager);
    EXPECT_FALSE(Require(manager.ShouldCommit()));
    EXPECT_THAT(manager.StartStep(), Fails(StatusCode::kDataLoss, "weight"));
  });
}

using TheEnd = WithLighthouse;

TEST_F(TheEnd, ComesAfterUntilAndStays) {
  Team(2, With()).Run([](Manager& manager, int) {
    int steps = 0;
    for (; Require(manager.StartStep(/*until=*/3)); ++steps) {
      EXPECT_EQ(manager.step(), steps);
      EXPECT_EQ(manager.outcome(), std::nullopt);
      Commit(manager);
    }
    EXPECT_EQ(steps, 3);
    EXPECT_EQ(manager.outcome(), Outcome::kFinished);
    EXPECT_FALSE(Require(manager.StartStep(/*until=*/3)));

    int32_t correct = 20;  // A last evaluation, over the last quorum.
    EXPECT_OK(manager.Allreduce(Tensor(&correct, 1)).Wait());
    EXPECT_EQ(correct, 40);
    manager.Close();
  });
  EXPECT_TRUE(lighthouse_.status().finished);
}

TEST_F(TheEnd, ByFinishIsToldToALatecomerWithTheSameRunId) {
  const auto first = Connect({.run_id = "1"});
  RunSteps(*first, 2);
  ASSERT_OK(first->Finish());
  EXPECT_EQ(first->outcome(), Outcome::kFinished);
  first->Close();

  const auto late = Connect({.run_id = "1"});
  EXPECT_FALSE(Require(late->StartStep()));
  EXPECT_EQ(late->outcome(), Outcome::kFinishedElsewhere);
}

TEST_F(TheEnd, WithNoRunIdLetsALatecomerStartAfresh) {
  for (int run = 0; run < 2; ++run) {
    const auto manager = Connect();
    Begin(*manager);
    EXPECT_EQ(manager->step(), 0);
    EXPECT_THAT(manager->batches(), ElementsAre(0));
    Commit(*manager);
    EXPECT_FALSE(Require(manager->StartStep(/*until=*/1)));
  }
  EXPECT_THAT(lighthouse_.events(LocalLighthouse::Kind::kRolledBack), IsEmpty());
}

TEST_F(TheEnd, ByADrainComesAtTheNextStepBoundary) {
  const auto manager = Connect();
  Begin(*manager);
  manager->RequestDrain();
  Commit(*manager);
  EXPECT_FALSE(Require(manager->StartStep()));
  EXPECT_EQ(manager->outcome(), Outcome::kDrained);
  manager->Close();
  EXPECT_FALSE(lighthouse_.status().finished);
}

TEST_F(TheEnd, IsNotDeclaredByAManagerThatAnExceptionDestroys) {
  const auto fail_after_a_first_phase = [&] {
    const auto manager = Connect();
    while (Require(manager->StartStep(/*until=*/1))) Commit(*manager);
    throw std::domain_error("the evaluation failed");
  };
  EXPECT_THROW(fail_after_a_first_phase(), std::domain_error);
  lighthouse_.AwaitEvent(LocalLighthouse::Kind::kLost);
  EXPECT_THAT(lighthouse_.events(LocalLighthouse::Kind::kFinished), IsEmpty());
}

}  // namespace
}  // namespace lightship::test
