// Stories of trainers that fail or misbehave.

#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using absl::StatusCode;
using test::Fails;
using testing::AllOf;
using testing::ContainsRegex;
using testing::Ge;
using testing::HasSubstr;
using testing::Lt;
using testing::Not;

auto Between(Duration low, Duration high) { return AllOf(Ge(low), Lt(high)); }

using Loss = Story;

TEST_F(Loss, ADeathCostsNoTimeout) {
  Train({"a", "b", "c"});
  Kill("c");
  EXPECT_LT(RunUntilCommitBy({"a", "b"}), 200ms);
  EXPECT_EQ(Transcript(),
            "c/0 died or left\n"
            "step 1 was aborted: c/0 died or left\n"
            "epoch 3 starts at step 1 with a and b\n");
}

TEST_F(Loss, AFrozenRankIsDroppedAfterHeartbeatTimeoutAndRejoinsByItself) {
  Train({"a", "b"});
  world_.Freeze(trainer("b"), 10s);
  EXPECT_THAT(RunUntilCommitBy({"a"}), Between(2s, 2200ms));
  EXPECT_THAT(Transcript(), HasSubstr("b/0 was silent for 2 s (heartbeat_timeout)"));
  RunUntilCommitBy({"b"});
  EXPECT_THAT(Transcript(), HasSubstr("b was healed"));
}

TEST_F(Loss, ABrokenRelayIsNoDeath) {
  cluster_.StartSidecar(0);
  Train({"a", "b"});
  cluster_.sidecars()[0]->BreakStream();
  Run(5s);
  RunUntilCommitBy({"a", "b"});
  cluster_.StartSidecar(0);
  Run(5s);
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(Transcript(), "");
}

TEST_F(Loss, ASidecarReportsItsRanksDeathAtOnce) {
  cluster_.StartSidecar(0);
  Train({"a", "b"});
  Kill("b");
  EXPECT_LT(RunUntilSaid("b/0 died or left"), 20ms);
}

TEST_F(Loss, ABrokenLinkCostsOneAbortAndNoMember) {
  Train({"a", "b"});
  trainer("b").quirks().broken_links = 1;
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(Transcript(),
            "step 1 was aborted: b/0: the connection was reset\n"
            "epoch 3 starts at step 1 with a and b\n");
}

TEST_F(Loss, TheDonorDiesDuringAHeal) {
  Train({"a", "b"});
  spec().heal = 1s;
  Start({"c"});
  RunUntil([&] { return plan("c").epoch() > 0; }, "the heal");
  Kill(trainer("c").rank().quorum().donor().replica());
  RunUntilCommitBy({"c"});
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("the heal at step"), Not(HasSubstr("ROLLBACK"))));
}

using Stragglers = Story;

TEST_F(Stragglers, AHungTrainerIsDroppedAfterStragglerTimeout) {
  Train({"a", "b"});
  trainer("b").quirks().hang = 1h;
  EXPECT_THAT(RunUntilSaid("b kept the others waiting for 5 s (straggler_timeout)"),
              Between(5s, 6s));
  EXPECT_LT(RunUntilCommitBy({"a"}), 200ms);
}

TEST_F(Stragglers, SoIsOneThatHangsBetweenEpochs) {
  spec().compute = 1s;
  Train({"a", "b"});
  Run(10ms);
  trainer("b").quirks() = {.hang = 1h, .hang_between_steps = true};
  Start({"c"});
  RunUntilCommitBy({"c"});
  EXPECT_THAT(Transcript(), HasSubstr("b kept the others waiting"));
}

TEST_F(Stragglers, OneWhoseRanksCannotReachEachOtherIsFreedToConnectAnew) {
  settings().set_ranks_per_replica(2);
  spec().sharding = JobSpec::Sharding::kManaged;
  Train({"a", "b"});
  const Machines b = machine("b") | trainer("b", 1).machine();
  // A veto makes the next collective one that begins a step, and not one of an update.
  trainer("a").quirks().vetoes = 1;
  RunUntilSaid("vetoed");
  world_.Cut(b, b, 1h, Traffic::kSmallData);
  RunUntilSaid("b kept the others waiting");
  const auto asks = [&] { return trainer("b").rank().phase() == protocol::Rank::Phase::kJoining; };
  EXPECT_LT(RunUntil(asks, "b to ask again"), 1s);
}

TEST_F(Stragglers, TheLastHolderIsWaitedFor) {
  spec().joining.overlapped = true;
  Train({"a"});
  Start({"b"});
  RunUntilSaid("healing b");
  trainer("a").quirks().hang = 30s;
  Run(40s);
  RunUntilCommitBy({"a", "b"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
}

TEST_F(Stragglers, AnExtendedDeadlineIsExempt) {
  Train({"a", "b"});
  trainer("b").quirks() = {.hang = 30s, .extends_deadline = true};
  Run(40s);
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(Transcript(), "");
}

TEST_F(Stragglers, AHealWhoseBytesAdvanceIsExempt) {
  Train({"a"});
  spec().heal = 12s;
  Start({"b"});
  RunUntilCommitBy({"b"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("aborted")));
}

TEST_F(Stragglers, SoIsACollectiveWhoseBytesAdvance) {
  Train({"a", "b"});
  spec().reduction = 12s;
  Run(40s);
  EXPECT_GT(RunUntilCommitBy({"a", "b"}), 1s);
  EXPECT_EQ(Transcript(), "");
}

using Mismatch = Story;

TEST_F(Mismatch, ASkippedCollectiveIsNamedWithinASecond) {
  Train({"a", "b"});
  trainer("b").quirks().skipped_collectives = 1;
  EXPECT_LT(
      RunUntilSaid(
          "b/0 voted after 0 gradient collectives, while a/0 waits in number 1 (allreduce of 8)"),
      1s);
  RunUntilCommitBy({"a", "b"});
}

TEST_F(Mismatch, AnotherShapeIsNamedWithBothCollectives) {
  Train({"a", "b"});
  trainer("b").quirks().other_shapes = 1;
  RunUntil([&] { return !trainer("a").rank().refusal().empty(); }, "a refusal");
  EXPECT_THAT(trainer("a").rank().refusal(), ContainsRegex("b/0.*allreduce of 9.*allreduce of 8"));
  RunUntilCommitBy({"a", "b"});
}

class Audit : public Story {
 protected:
  Audit() { settings().set_audit_every(5); }

  // Replicas that have just been healed have no say.
  void TrainPastTheFirstHeal(const Names& replicas) {
    Train(replicas);
    RunUntil([&] { return step("a") == 3; }, "step 3");
  }
};

TEST_F(Audit, TheMinorityIsNamedAndHealed) {
  settings().set_ranks_per_replica(2);
  TrainPastTheFirstHeal({"a", "b", "c"});
  trainer("a", 1).FlipBit();
  RunUntilSaid("a was healed");
  EXPECT_THAT(Transcript(),
              AllOf(HasSubstr("audit at step 5: the state of a differs from the majority's"),
                    HasSubstr("\"weights\" differs between a/1 and b/1")));
  EXPECT_EQ(trainer("a", 1).model().flips, 0);
  RunUntilCommitBy({"a", "b", "c"});
}

TEST_F(Audit, WithNoMajorityEveryRankIsToldWhichTensorDiffers) {
  TrainPastTheFirstHeal({"a", "b"});
  trainer("b").FlipBit();
  RunUntilExit({"a", "b"});
  for (const char* name : {"a", "b"}) {
    EXPECT_THAT(
        trainer(name).error(),
        Fails(StatusCode::kDataLoss, "no majority: \"weights\" differs between a/0 and b/0"));
  }
}

TEST_F(Audit, ARepeatSendsOnlyThatReplicaAway) {
  TrainPastTheFirstHeal({"a", "b", "c"});
  trainer("c").FlipBit();
  RunUntilSaid("c was healed");
  trainer("c").FlipBit();
  RunUntilExit({"c"});
  EXPECT_THAT(trainer("c").error(), Fails(StatusCode::kDataLoss, "the majority's again"));
  RunUntilCommitBy({"a", "b"});
}

TEST_F(Audit, IfHealsDoNotHelpOneOfTwoThatBeganTogetherTheJobFails) {
  settings().set_audit_every(1);
  Start({"a", "b"});
  Spoil("b", Flaw::kBadMemory);
  RunUntilExit({"a", "b"});
  EXPECT_THAT(trainer("a").error(), Fails(StatusCode::kDataLoss, "differs"));
}

TEST_F(Audit, ReplicasJustHealedCannotOutvoteTheirDonor) {
  TrainPastTheFirstHeal({"a"});
  Start({"b", "c"});
  RunUntilSaid("c was healed");
  trainer("b").FlipBit();
  trainer("c").FlipBit();
  RunUntilSaid("the state of b and c differs from the majority's");
}

TEST_F(Audit, AHashThatTheTrainerSpoiledCostsOneRetryAndNoHeal) {
  TrainPastTheFirstHeal({"a", "b", "c"});
  const uint64_t epoch = plan("a").epoch();
  spec().changes_state_in_steps = true;
  RunUntil([&] { return step("a") == 50; }, "step 50");
  EXPECT_EQ(plan("a").epoch(), epoch + 1);
  EXPECT_TRUE(trainer("a").rank().quorum().member().kept());
  EXPECT_FALSE(trainer("a").rank().audit_method().beside_compute);
  EXPECT_THAT(Transcript(), Not(HasSubstr("heal")));
}

TEST_F(Audit, AfterADifferenceThatWasRealHashesAreTakenBesideTheComputeAgain) {
  TrainPastTheFirstHeal({"a", "b", "c"});
  trainer("c").FlipBit();
  RunUntilSaid("c was healed");
  EXPECT_TRUE(trainer("a").rank().audit_method().beside_compute);
}

TEST_F(Audit, ANewcomerStaysOutOfARepeatedAudit) {
  spec().compute = 1s;
  spec().steady = true;
  TrainPastTheFirstHeal({"a", "b", "c"});
  trainer("c").FlipBit();
  RunUntil([&] { return step("a") == 5; }, "step 5");
  Start({"d"});
  RunUntilSaid("the state of c differs");
  EXPECT_THAT(Transcript(), HasSubstr("starts at step 5 with a, b and c\n"));
}

TEST_F(Audit, SamplesFindAFlipInFrozenStateWhenTheirTurnComes) {
  TrainPastTheFirstHeal({"a", "b", "c"});
  trainer("c").FlipBit(/*frozen=*/true);
  RunUntilSaid("c was healed");
  EXPECT_LE(step("a"), 5 * Model::kFrozenParts);
  EXPECT_GT(step("a"), 5);
}

TEST_F(Audit, AWholeHashIsNotComparedWithSamples) {
  TrainPastTheFirstHeal({"a", "b", "c"});
  const uint64_t epoch = plan("a").epoch();
  trainer("a").quirks().audit_requests = 100;
  RunUntil([&] { return step("a") == 12; }, "step 12");
  EXPECT_EQ(plan("a").epoch(), epoch);
}

TEST_F(Audit, SamplesThatDifferBesideAWholeHashHaveAllHashedInFull) {
  TrainPastTheFirstHeal({"a", "b", "c"});
  trainer("a").quirks().audit_requests = 100;
  trainer("c").FlipBit();
  RunUntilSaid("audit at step 5: the state of c differs");
}

TEST_F(Audit, WithAReleasedTrainerEveryHashIsWholeAndTakenFirst) {
  Start({"a", "b"});
  spec().joining.chunks = false;
  TrainPastTheFirstHeal({"c"});
  EXPECT_FALSE(trainer("a").rank().audit_method().sample);
  EXPECT_FALSE(trainer("a").rank().audit_method().beside_compute);
  trainer("b").FlipBit(/*frozen=*/true);
  RunUntilSaid("audit at step 5: the state of b differs");
}

}  // namespace
}  // namespace lightship::sim
