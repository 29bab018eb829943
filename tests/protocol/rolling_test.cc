// Stories of replicas that follow the job while their state arrives.

#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using absl::StatusCode;
using protocol::Part;
using test::Fails;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class Rolling : public Story {
 protected:
  Rolling() { spec().joining = {.rolling = true, .rolling_rounds = 30}; }

  // Runs until the replica has applied some updates as a rolling member. Clears the transcript.
  void RollIn(const std::string& replica) {
    Start({replica});
    RunUntil([&] { return part(replica) == Part::kRolling; }, replica + " rolls");
    RunSteps(replica, 2);
    Transcript();
  }

  void RunSteps(const std::string& replica, uint64_t count) {
    const uint64_t last = step(replica) + count;
    RunUntil([&] { return step(replica) >= last; }, "more steps");
  }

  // As a restarted replica is, until it has contributed.
  void RollInOnProbation(const std::string& replica) {
    RollIn(replica);
    Kill(replica);
    RollIn(replica);
  }

  void ExpectToGetInWithoutStartingOver(const std::string& replica) {
    RunUntilCommitBy({replica});
    EXPECT_EQ(trainer(replica).rolling_starts(), 1);
  }
};

TEST_F(Rolling, AJoinerFollowsWithoutBatchesAndIsThenHealedBesideAStep) {
  Train({"a", "b"});
  Start({"c"});
  RunUntil([&] { return part("c") == Part::kRolling; }, "c rolls");
  RunSteps("c", 10);
  EXPECT_THAT(trainer("c").rank().batches(), IsEmpty());
  EXPECT_FALSE(trainer("c").rank().holds_committed_state());
  EXPECT_TRUE(trainer("a").rank().must_serve());
  RunUntilCommitBy({"c"});
  EXPECT_EQ(Transcript(),
            "c asks to join\n"
            "epoch 3 starts at step 2 with a and b, rolling in c\n"
            "epoch 4 starts at step 32 with a and b, healing c\n"
            "c was healed to step 32 from a and b\n"
            "epoch 5 starts at step 33 with a, b and c\n");
  EXPECT_FALSE(trainer("a").rank().must_serve());
}

TEST_F(Rolling, AShardedReplicaRollsUntilItsLastRankHasCaughtUp) {
  settings().set_ranks_per_replica(3);
  spec().sharding = JobSpec::Sharding::kManaged;
  Train({"a"});
  RollIn("b");
  ExpectToGetInWithoutStartingOver("b");
  EXPECT_FALSE(world_.reached[static_cast<size_t>(Path::kRollingCutShort)]);
}

TEST_F(Rolling, TheLastHealBlocksIfTheJoinerAsksForThat) {
  Train({"a"});
  spec().joining.last_heal_blocks = true;
  RollIn("b");
  RunUntil([&] { return part("b") == Part::kHealer; }, "b's last heal", 100us);
  EXPECT_TRUE(plan("b").heal_only());
}

TEST_F(Rolling, NobodyRollsInTheLastStepOfItsLoop) {
  spec().steps = 12;
  Train({"a"});
  RollIn("b");
  RunUntilExit({"a", "b"});
  EXPECT_THAT(Transcript(), HasSubstr("b was healed to step 11"));
  EXPECT_EQ(trainer("b").fate(), Fate::kFinished);
}

TEST_F(Rolling, AMemberWhoseLoopBreaksOffDoesNotFinishTheJob) {
  Train({"a"});
  RollIn("b");
  spec().announces_end = false;
  // Its loop now ends after the step that it is in.
  Spoil("b", Flaw::kShortLoop);
  RunUntilExit({"b"});
  EXPECT_EQ(trainer("b").fate(), Fate::kFinishedElsewhere);
  RunSteps("a", 3);
  EXPECT_THAT(Transcript(), Not(HasSubstr("finished")));
}

TEST_F(Rolling, WithAReleasedTrainerInTheQuorumTheHealIsOverlapped) {
  const Joining rolling = std::exchange(spec().joining, {.chunks = false});
  Train({"a"});
  spec().joining = rolling;
  Start({"b"});
  RunUntil([&] { return plan("b").epoch() > 0; }, "b's first epoch");
  EXPECT_EQ(part("b"), Part::kHealer);
  EXPECT_FALSE(plan("b").heal_only());
  RunUntilCommitBy({"b"});
}

TEST_F(Rolling, AReleasedJoinerHasARollingMemberHealedWithIt) {
  Train({"a"});
  RollIn("b");
  spec().joining = {.chunks = false};
  Start({"c"});
  RunUntilCommitBy({"b", "c"});
  EXPECT_THAT(Transcript(), HasSubstr("with a, healing b and c\n"));
}

TEST_F(Rolling, AMemberSitsOutABlockingHealAndMissesNothing) {
  Train({"a"});
  RollIn("b");
  spec().joining = {};
  Start({"c"});
  RunUntilSaid("with a and c, rolling in b");
  EXPECT_THAT(Transcript(), HasSubstr("with a, healing c\n"));
  ExpectToGetInWithoutStartingOver("b");
}

TEST_F(Rolling, AMemberThatSitsOutAHealWhichFailsMissesNothing) {
  Train({"a"});
  RollIn("b");
  spec().joining = {};
  Start({"c"});
  Spoil("c", Flaw::kDiesInHeals);
  ExpectToGetInWithoutStartingOver("b");
  EXPECT_FALSE(trainer("c").alive());
}

TEST_F(Rolling, AMemberOutlivesItsDonorAndTheLighthouse) {
  Train({"a", "b"});
  RollIn("c");
  Kill(trainer("c").rank().quorum().donor().replica());
  RunSteps("c", 3);
  cluster_.StartLighthouse();
  ExpectToGetInWithoutStartingOver("c");
}

TEST_F(Rolling, AMemberOnProbationStaysThroughAVetoByAllTheContributors) {
  Train({"a"});
  RollInOnProbation("b");
  trainer("a").quirks().vetoes = 1;
  ExpectToGetInWithoutStartingOver("b");
  EXPECT_THAT(Transcript(), HasSubstr("vetoed"));
}

TEST_F(Rolling, AMemberOnProbationIsNotHeldBackForAnOutage) {
  Train({"a"});
  RollInOnProbation("b");
  world_.Cut(~Machines{0}, ~Machines{0}, 5s);
  RunUntilCommitBy({"b"});
  EXPECT_THAT(Transcript(), testing::AllOf(HasSubstr("was silent"), Not(HasSubstr("held back"))));
}

TEST_F(Rolling, AMemberStaysThroughAnAbortOfItsLastHeal) {
  Train({"a"});
  RollIn("b");
  const uint64_t last_step = plan("b").step() + 30;
  RunUntil([&] { return step("a") == last_step; }, "the end of b's rolling", 100us);
  // The abort comes before the state does.
  world_.Cut(machine("a"), machine("b"), 500ms, Traffic::kLargeData);
  trainer("a").quirks().vetoes = 1;
  ExpectToGetInWithoutStartingOver("b");
  EXPECT_THAT(Transcript(), testing::ContainsRegex("healing b\n.*vetoed.*healing b\n"));
}

TEST_F(Rolling, ASecondRetryGoesWithoutTheMemberWhichThenStartsOver) {
  Train({"a", "c"});
  RollIn("b");
  trainer("a").quirks().vetoes = 2;
  RunUntilCommitBy({"b"});
  EXPECT_EQ(trainer("b").rolling_starts(), 2);
}

TEST_F(Rolling, AMemberThatKeepsVetoingIsHeldBack) {
  Train({"a"});
  RollIn("b");
  Spoil("b", Flaw::kVetoes);
  RunUntilSaid("b was blamed for three aborts in a row");
  RunSteps("a", 3);
}

TEST_F(Rolling, ARetryWithCollectivesOfTheTrainersOwnIsComputedAgain) {
  spec().gradient_group = false;
  Train({"a", "b"});
  RollIn("c");
  // The reduction breaks for c alone, so nothing spoils what the contributors have.
  const uint64_t epoch = plan("a").epoch();
  trainer("c").quirks().broken_links = 1;
  RunUntil([&] { return plan("a").epoch() > epoch; }, "the retry", 100us);
  EXPECT_TRUE(trainer("a").rank().quorum().member().kept());
  EXPECT_EQ(plan("a").rolling(), 1);
  EXPECT_TRUE(plan("a").recompute());
}

TEST_F(Rolling, AMemberThatHangsIsDroppedAlthoughItsBytesArrive) {
  Train({"a"});
  RollIn("b");
  trainer("b").quirks().hang = 1h;
  trainer("b").quirks().fetches_while_hanging = true;
  EXPECT_LT(RunUntilSaid("b kept the others waiting"), 6s);
}

TEST_F(Rolling, TheLastHolderHealsItsSuccessorBeforeItDrains) {
  settings().set_straggler_timeout_ms(60'000);
  spec().joining.rolling_rounds = 1000;
  Train({"a"});
  RollIn("b");
  // The successor asks to join only after the drain's wait for a newcomer would have run out.
  trainer("b").quirks().doze = 20s;
  trainer("a").RequestDrain();
  RunUntilExit({"a"});
  EXPECT_EQ(trainer("a").fate(), Fate::kDrained);
  RunUntilCommitBy({"b"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
}

TEST_F(Rolling, BelowMinReplicasTheMemberIsHealedAtOnce) {
  settings().set_min_replicas(2);
  Train({"a", "b"});
  RollIn("c");
  const uint64_t before = step("c");
  Kill("b");
  RunUntilCommitBy({"a", "c"});
  EXPECT_EQ(step("c"), before + 1);
}

TEST_F(Rolling, PartialStateIsNoSourceForALineage) {
  Train({"a"});
  RollIn("b");
  Kill("a");
  RunUntilExit({"b"});
  EXPECT_THAT(trainer("b").error(), Fails(StatusCode::kDataLoss, "a rolling heal"));
}

TEST_F(Rolling, ANewLighthouseDoesNotGiveUpTheHoldersForARollingMember) {
  settings().set_restart_grace_ms(20'000);
  Train({"a"});
  RollIn("b");
  cluster_.StartLighthouse();
  world_.Cut(machine("a"), lighthouse().machine(), 6s);
  ExpectToGetInWithoutStartingOver("b");
  EXPECT_THAT(Transcript(), Not(HasSubstr("did not report")));
}

TEST_F(Rolling, AnAuditThatTheMemberHasNoPartInDoesNotClearItsName) {
  settings().set_audit_every(5);
  Train({"a", "b", "c"});
  Spoil("c", Flaw::kBadMemory);
  RunUntilExit({"c"});
  EXPECT_THAT(trainer("c").error(), Fails(StatusCode::kDataLoss, "the majority's again"));
  EXPECT_EQ(trainer("c").rolling_starts(), 1);
}

using Chunks = Story;

TEST_F(Chunks, AtAStartEachJoinerGetsTheStateFromTheOneBefore) {
  Start({"a", "b", "c", "d"});
  RunUntil([&] { return plan("d").epoch() > 0 && plan("c").epoch() > 0; }, "a heal");
  EXPECT_EQ(trainer("d").rank().quorum().donor().replica(), "c");
  EXPECT_TRUE(trainer("c").rank().quorum().passes_on());
  EXPECT_FALSE(trainer("d").rank().quorum().passes_on());
  RunUntilCommitBy({"a", "b", "c", "d"});
}

TEST_F(Chunks, WhenAJoinerThatPassesOnDiesTheRestAreHealedBeforeTheFirstStep) {
  spec().heal = 1s;
  Start({"a", "b", "c", "d"});
  RunUntil([&] { return plan("d").epoch() > 0; }, "a heal");
  Kill("b");
  RunUntilCommitBy({"c", "d"});
  EXPECT_EQ(step("d"), 1);
  EXPECT_THAT(Transcript(), HasSubstr("epoch 2 starts at step 0 with a, healing c and d\n"));
}

TEST_F(Chunks, AJoinerStaysForTheRetryWhenOneOfItsDonorsDies) {
  Train({"a", "b", "c"});
  spec().heal = 1s;
  Start({"d"});
  RunUntil([&] { return plan("d").epoch() > 0; }, "a heal");
  EXPECT_EQ(trainer("d").rank().quorum().more_donors_size(), 2);
  const uint64_t before = plan("d").step();
  Kill("b");
  RunUntilCommitBy({"d"});
  EXPECT_EQ(step("d"), before + 1);
}

TEST_F(Chunks, OneReleasedTrainerHasEveryJoinerServedByAHolder) {
  Start({"a", "b", "c"});
  spec().joining.chunks = false;
  Start({"d"});
  RunUntil([&] { return plan("c").epoch() > 0; }, "a heal");
  EXPECT_FALSE(plan("c").chunks());
  EXPECT_EQ(trainer("c").rank().quorum().donor().replica(), "a");
  RunUntilCommitBy({"a", "b", "c", "d"});
}

}  // namespace
}  // namespace lightship::sim
