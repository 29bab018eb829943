// Stories of replicas that come and go.

#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using absl::StatusCode;
using test::Fails;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Role = protocol::ReplicaStatus::Role;

using Forming = Story;

TEST_F(Forming, FirstQuorumGathersLatecomersAndSharesOneReplicasWeights) {
  Start({"a", "b"});
  Run(300ms);
  Start({"c"});
  EXPECT_NE(trainer("a").model().chain, trainer("c").model().chain);
  RunUntilCommitBy({"a", "b", "c"});
  EXPECT_EQ(Transcript(),
            "leading, in term 1\n"
            "a asks to join\n"
            "b asks to join\n"
            "c asks to join\n"
            "epoch 1 starts at step 0 with a, healing b and c\n"
            "b was healed to step 0 from a\n"
            "c was healed to step 0 from a through b\n"
            "epoch 2 starts at step 0 with a, b and c\n");
  EXPECT_EQ(trainer("a").model().chain, trainer("c").model().chain);
}

TEST_F(Forming, ALargeJobFormsAndGoesOnAfterALoss) {
  Names names;
  for (int i = 0; i < 40; ++i) names.push_back("r" + std::to_string(i));
  Train(names);
  Kill(names.back());
  names.pop_back();
  RunUntilCommitBy(names);
  EXPECT_EQ(plan("r0").members(), 39);
}

TEST_F(Forming, AQuorumThatGoesOutInPartsNeedsNoHeartbeat) {
  cluster_.config.answers_at_once = 3;
  cluster_.config.tick = 20ms;
  Names names;
  for (int i = 0; i < 9; ++i) names.push_back("r" + std::to_string(i));
  Train(names);
  Kill(names.back());
  names.pop_back();
  RunUntilSaid("starts at step");
  const auto all_in = [&] {
    return std::ranges::all_of(names, [&](const auto& name) { return plan(name).members() == 8; });
  };
  EXPECT_LT(RunUntil(all_in, "all are in the new epoch"), 100ms);
  RunUntilCommitBy(names);
}

TEST_F(Forming, StepsWriteNothing) {
  Train({"a", "b"});
  const std::string record = cluster_.store().Peek(job_key());
  Run(10s);
  EXPECT_GT(step("a"), 100);
  EXPECT_EQ(cluster_.store().Peek(job_key()), record);
}

TEST_F(Forming, BelowMinReplicasItSaysWhyAndThenHealsANewcomer) {
  settings().set_min_replicas(2);
  Train({"a", "b"});
  Kill("b");
  RunUntilSaid("waiting for 1 more replica (have 1, need 2: min_replicas)");
  const uint64_t stalled_at = step("a");
  Run(1min);
  EXPECT_EQ(step("a"), stalled_at);
  Train({"c"});
  EXPECT_EQ(step("c"), stalled_at + 1);
}

TEST_F(Forming, AReplicaThatDiesWhileWaitingIsNotCounted) {
  settings().set_min_replicas(2);
  Start({"a"});
  Run(1s);
  Kill("a");
  Start({"b"});
  Run(10s);
  EXPECT_THAT(Transcript(), Not(HasSubstr("epoch")));
}

TEST_F(Forming, AReplicaCountsOnlyWithAllItsRanks) {
  settings().set_ranks_per_replica(2);
  Train({"a"});
  job_.Start("b").ranks[1]->Kill();
  Run(10s);
  EXPECT_EQ(role("b"), Role::kStarting);
  job_.StartRank(job_.replicas().at("b"), 1);
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(plan("a").members(), 2);
}

TEST_F(Forming, AnOverlappedHealTakesPartInAStepWithoutBatches) {
  spec().joining.overlapped = true;
  Train({"a"});
  Start({"b"});
  RunUntil([&] { return plan("b").epoch() > 0; }, "b's first epoch");
  EXPECT_FALSE(plan("b").heal_only());
  EXPECT_FALSE(trainer("b").rank().contributing());
  EXPECT_THAT(trainer("b").rank().batches(), ElementsAre());
  RunUntilCommitBy({"b"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("aborted")));
}

TEST_F(Forming, ANewcomerStaysOutOfTheRetryOfAnAbortedStep) {
  spec().compute = 1s;
  Train({"a", "b"});
  Start({"c"});
  Kill("b");
  RunUntilCommitBy({"a"});
  EXPECT_THAT(Transcript(), HasSubstr("epoch 3 starts at step 1 with a\n"));
  RunUntilCommitBy({"c"});
}

TEST_F(Forming, SurvivorsKeepTheirBatchesAndTheLostOnesComeNext) {
  Train({"a", "b", "c"});
  Kill("b");
  // The retry computes nothing, so it is over within a few messages.
  RunUntil([&] { return plan("a").members() == 2 && plan("c").members() == 2; }, "the retry", 50us);
  EXPECT_THAT(trainer("a").rank().batches(), ElementsAre(3));
  EXPECT_THAT(trainer("c").rank().batches(), ElementsAre(5));
  EXPECT_TRUE(trainer("c").rank().quorum().member().kept());
  RunUntilCommitBy({"a"});
  Run(10ms);
  EXPECT_THAT(trainer("a").rank().batches(), ElementsAre(4));
}

TEST_F(Forming, AfterEveryReplicaDiesTheNewestCheckpointWins) {
  Train({"a", "b"});
  RunUntil([&] { return step("a") == 10; }, "step 10");
  Kill("a");
  Kill("b");
  job_.Start("a", /*age=*/1);
  job_.Start("b", /*age=*/0);
  const Duration grace = RunUntilSaid(
      "ROLLBACK: no replica was left with the state of step 10, so the job goes on from step 8, "
      "as held by b");
  EXPECT_GE(grace, 3s);
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(step("a"), 9);
}

TEST_F(Forming, AHolderThatReturnsWithinRestartGracePreventsARollback) {
  Train({"a"});
  world_.Freeze(trainer("a"), 4s);
  Run(3s);
  Start({"b"});
  RunUntilCommitBy({"a", "b"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
}

TEST_F(Forming, NoGradientsAreKeptIntoANewLineage) {
  Train({"a"});
  // The wipe aborts a's step. Its new lineage then starts with a heal, at the same step.
  cluster_.store().Wipe();
  cluster_.StartLighthouse();
  Start({"b"});
  RunUntil([&] { return plan("a").holders() == 2; }, "the first step together");
  EXPECT_FALSE(trainer("a").rank().quorum().member().kept());
}

TEST_F(Forming, AJobWithNoUsableStateInSightWaitsRestartGraceBeforeItFails) {
  settings().set_audit_every(1);
  Start({"a", "b"});
  RunUntil([&] { return plan("b").epoch() == 2; }, "step 0");
  trainer("b").FlipBit();
  RunUntil([&] { return trainer("b").rank().position().damaged(); }, "the audit");
  Kill("a");
  EXPECT_GE(RunUntilExit({"b"}), 3s);
  EXPECT_THAT(trainer("b").error(), Fails(StatusCode::kDataLoss, "no replica has usable state"));
}

TEST_F(Forming, TheRecordDoesNotGrowWithJoinsAndKills) {
  Train({"a"});
  const auto size_after = [&](int cycles) {
    for (int i = 0; i < cycles; ++i) {
      Train({"b"});
      Kill("b");
      RunUntilCommitBy({"a"});
    }
    Run(1s);
    return cluster_.store().Peek(job_key()).size();
  };
  const size_t levelled = size_after(200);
  EXPECT_LT(size_after(300), levelled + levelled / 10);
}

using Spares = Story;

TEST_F(Spares, WaitBeyondMaxReplicasAndTakeTheFirstFreePlace) {
  settings().set_max_replicas(2);
  Train({"a", "b"});
  Start({"c", "d"});
  Run(10s);
  EXPECT_EQ(Transcript(), "c asks to join\nd asks to join\n");
  EXPECT_EQ(role("c"), Role::kWaiting);
  Kill("a");
  RunUntilCommitBy({"b", "c"});
  EXPECT_EQ(role("d"), Role::kWaiting);
}

using Drain = Story;

TEST_F(Drain, OneRanksRequestTakesItsWholeReplicaOutWithNoAbort) {
  settings().set_ranks_per_replica(2);
  Train({"a", "b"});
  trainer("b", 1).RequestDrain();
  RunUntilExit({"b"});
  RunUntilCommitBy({"a"});
  EXPECT_EQ(trainer("b", 0).fate(), Fate::kDrained);
  EXPECT_EQ(trainer("b", 1).fate(), Fate::kDrained);
  EXPECT_EQ(Transcript(), "b was drained\nepoch 3 starts at step 2 with a\n");
}

TEST_F(Drain, ARankThatComesBackLateToANewLeaderLeavesWithItsSibling) {
  settings().set_ranks_per_replica(2);
  Train({"a", "b"});
  trainer("b", 1).quirks() = {.hang = 1min, .hang_between_steps = true};
  Run(1s);
  world_.Freeze(trainer("b", 0), 20s);
  RunUntilCommitBy({"a"});
  // The new leader grants the drain before it has heard of b/0.
  cluster_.StartLighthouse();
  trainer("b", 1).RequestDrain();
  RunUntilExit({"b"});
  EXPECT_EQ(trainer("b", 0).fate(), Fate::kDrained);
  EXPECT_EQ(trainer("b", 1).fate(), Fate::kDrained);
}

TEST_F(Drain, ASpareLeavesAtOnce) {
  settings().set_max_replicas(1);
  Train({"a"});
  Start({"b"});
  trainer("b").RequestDrain();
  EXPECT_LT(RunUntilExit({"b"}), 1s);
  EXPECT_EQ(trainer("b").fate(), Fate::kDrained);
}

TEST_F(Drain, TheLastHolderFirstPassesItsStateOn) {
  spec().compute = 1s;
  Train({"a"});
  Start({"b"});
  trainer("a").RequestDrain();
  RunUntilExit({"a"});
  RunUntilCommitBy({"b"});
  EXPECT_EQ(step("b"), step("a") + 1);
  EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
}

TEST_F(Drain, AHolderThatALossLeavesAsTheLastAlsoStays) {
  spec().compute = 1s;
  Train({"a", "c"});
  Start({"b"});
  trainer("a").RequestDrain();
  Run(500ms);
  Kill("c");
  RunUntilExit({"a"});
  RunUntilCommitBy({"b"});
  EXPECT_EQ(step("b"), step("a") + 1);
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("was aborted"), Not(HasSubstr("ROLLBACK"))));
}

class Finishing : public Story {
 protected:
  Finishing() { spec().steps = 5; }
};

TEST_F(Finishing, SparesAndLateArrivalsOfTheSameRunAreTold) {
  spec().run_id = "run";
  settings().set_max_replicas(2);
  Train({"a", "b"});
  Start({"spare"});
  RunUntilExit({"a", "b", "spare"});
  EXPECT_THAT(Transcript(), HasSubstr("finished after 5 steps"));
  EXPECT_EQ(trainer("a").fate(), Fate::kFinished);
  EXPECT_EQ(trainer("b").fate(), Fate::kFinished);
  EXPECT_EQ(trainer("spare").fate(), Fate::kFinishedElsewhere);

  cluster_.StartLighthouse();
  Start({"b"});
  RunUntilExit({"b"});
  EXPECT_EQ(trainer("b").fate(), Fate::kFinishedElsewhere);
}

TEST_F(Finishing, WithoutARunIdALateArrivalStartsAfresh) {
  Train({"a"});
  RunUntilExit({"a"});
  Start({"a"});
  RunUntilExit({"a"});
  EXPECT_EQ(trainer("a").fate(), Fate::kFinished);
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("epoch 2 starts at step 0"), Not(HasSubstr("ROLL"))));
}

using Retirement = Story;

TEST_F(Retirement, OneNewRankRetiresAllTheOldOnes) {
  settings().set_ranks_per_replica(2);
  Train({"a", "b"});
  const Trainer& old_0 = trainer("b", 0);
  const Trainer& old_1 = trainer("b", 1);
  job_.StartRank(job_.replicas().at("b"), 0);
  Run(1s);
  EXPECT_THAT(old_0.error(), Fails(StatusCode::kAborted, "a newer process has taken"));
  EXPECT_THAT(old_1.error(), Fails(StatusCode::kAborted, "a newer process has taken"));
  job_.StartRank(job_.replicas().at("b"), 1);
  RunUntilCommitBy({"a", "b"});
}

TEST_F(Retirement, AnOldProcessThatThawsDoesNotDisplaceItsSuccessor) {
  Train({"a", "b"});
  Trainer& old = trainer("b");
  world_.Freeze(old, 10s);
  Train({"b"});
  Run(15s);
  EXPECT_THAT(old.error(), Fails(StatusCode::kAborted, "a newer process has taken"));
  EXPECT_THAT(Transcript(), Not(HasSubstr("aborted")));
}

using Settings = Story;

TEST_F(Settings, ADifferenceIsRefusedWithBothValuesAndDisturbsNobody) {
  Train({"a"});
  settings().set_max_retries(3);
  Start({"b"});
  RunUntilExit({"b"});
  EXPECT_THAT(trainer("b").error(),
              Fails(StatusCode::kFailedPrecondition, "max_retries is 3 here and 10 in the job"));
  RunUntilCommitBy({"a"});
  EXPECT_EQ(plan("a").epoch(), 1);
}

TEST_F(Settings, StayForRestartGraceInCaseTheOldRanksReturn) {
  Train({"a"});
  Kill("a");
  Run(100ms);
  settings().set_max_retries(3);
  Start({"b"});
  Run(2700ms);
  EXPECT_FALSE(trainer("b").rank().admitted());
  RunUntilCommitBy({"b"});
}

TEST_F(Settings, CanChangeOnceTheOldRanksHaveGone) {
  Train({"a"});
  Kill("a");
  Run(100ms);
  settings().set_ranks_per_replica(2);
  Train({"a"});
  EXPECT_EQ(trainer("a").rank().quorum().ranks(), 2);
}

TEST_F(Settings, ThatMakeNoSenseAreRefusedByName) {
  settings().set_min_replicas(3);
  settings().set_max_replicas(2);
  Start({"a"});
  RunUntilExit({"a"});
  EXPECT_THAT(trainer("a").error(), Fails(StatusCode::kInvalidArgument, "max_replicas is 2"));
}

}  // namespace
}  // namespace lightship::sim
