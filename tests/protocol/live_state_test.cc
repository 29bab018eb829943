// Stories in which a job could lose the state that its replicas hold, and must not.

#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using absl::StatusCode;
using test::Fails;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class LiveState : public Story {
 protected:
  // Wipes the store under two holders and a spare, and lets the spare reach the new leader first.
  uint64_t WipeWhileHoldersAreAway(Duration length) {
    settings().set_max_replicas(2);
    Train({"a", "b"});
    Start({"spare"});
    Run(30s);
    for (const char* name : {"a", "b"}) world_.Freeze(trainer(name), length);
    cluster_.store().Wipe();
    cluster_.StartLighthouse();
    Transcript();
    return step("a");
  }
};

TEST_F(LiveState, AfterAWipeASpareWaitsForTheHolders) {
  const uint64_t reached = WipeWhileHoldersAreAway(2500ms);
  Run(10s);
  EXPECT_GT(step("a"), reached);
  EXPECT_THAT(Transcript(), AllOf(Not(HasSubstr("at step 0")), Not(HasSubstr("ROLLBACK"))));
}

TEST_F(LiveState, HoldersThatReturnLateAfterAWipeOverruleTheSpare) {
  const uint64_t reached = WipeWhileHoldersAreAway(10s);
  RunUntilSaid("from before the store was wiped");
  Run(2s);
  EXPECT_GT(step("a"), reached);
  EXPECT_GT(step("b"), reached);
}

// The store is wiped, and the lighthouse dies when only rank 0 of each replica has heard a commit.
class HalfHeardCommit : public Story {
 protected:
  HalfHeardCommit() {
    settings().set_ranks_per_replica(2);
    spec().sharding = JobSpec::Sharding::kManaged;
    spec().steady = true;
  }

  // Begins with the next vote.
  void Strike(const Names& replicas) {
    Run(50ms);
    before_ = step("a");
    for (const std::string& name : replicas) {
      world_.Cut(lighthouse().machine(), trainer(name, 1).machine(), 300ms);
    }
    Run(200ms);
    for (const std::string& name : replicas) {
      EXPECT_EQ(trainer(name, 1).model().step, before_);
      trainer(name, 1).BreakStream(/*rank_gone=*/false);
    }
    cluster_.store().Wipe();
    cluster_.StartLighthouse();
  }

  void ExpectTheCommitToStand(const Names& replicas) {
    RunUntilSaid(absl::StrCat("starts at step ", before_ + 1));
    RunUntilCommitBy(replicas);
    EXPECT_THAT(Transcript(), AllOf(Not(HasSubstr("healing")), Not(HasSubstr("ROLLBACK"))));
  }

  uint64_t before_ = 0;
};

TEST_F(HalfHeardCommit, ReachesTheOtherRanks) {
  Train({"a", "b"});
  Strike({"a", "b"});
  ExpectTheCommitToStand({"a", "b"});
}

TEST_F(HalfHeardCommit, AlsoAmongTrainersOfTheFirstRelease) {
  spec().joining.chunks = false;
  Train({"a"});
  Strike({"a"});
  ExpectTheCommitToStand({"a"});
}

TEST_F(HalfHeardCommit, AlsoIfTheRankThatKnowsComesLast) {
  Train({"a"});
  Strike({"a"});
  world_.Freeze(trainer("a"), 4s);
  ExpectTheCommitToStand({"a"});
}

TEST_F(HalfHeardCommit, AlsoIfItsTrainerHasYetToLookAtTheVerdict) {
  Train({"a"});
  trainer("a").quirks().doze = 1500ms;
  Strike({"a"});
  EXPECT_EQ(step("a"), before_);
  ExpectTheCommitToStand({"a"});
}

TEST_F(HalfHeardCommit, EndsTheEpochOnAllRanksIfItDidSoOnOne) {
  spec().sharding = JobSpec::Sharding::kOwn;
  Train({"a", "b"});
  EXPECT_EQ(lighthouse().Drain("b"), "");
  Strike({"a"});
  ExpectTheCommitToStand({"a"});
}

TEST_F(HalfHeardCommit, IsAwaitedForStragglerTimeoutAtMost) {
  Train({"a"});
  Strike({"a"});
  trainer("a").Kill();
  EXPECT_LT(RunUntil([&] { return trainer("a", 1).forgotten(); }, "a verdict"), 7s);
}

TEST_F(HalfHeardCommit, AndForHeartbeatTimeoutInADrain) {
  Train({"a"});
  Strike({"a"});
  trainer("a").Kill();
  trainer("a", 1).RequestDrain();
  EXPECT_LT(RunUntil([&] { return trainer("a", 1).forgotten(); }, "a verdict"), 4s);
}

TEST_F(LiveState, AfterTheLighthouseWasOutOfReachAllGoOnTogether) {
  Train({"a", "b", "c"});
  Duration length = 3s;
  for (const char* name : {"a", "b", "c"}) {
    world_.Cut(machine(name), lighthouse().machine(), length);
    world_.Cut(lighthouse().machine(), machine(name), length);
    length += 700ms;
  }
  Run(3s);
  EXPECT_LT(RunUntilCommitBy({"a", "b", "c"}), 2s);
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("was silent"), Not(HasSubstr("healing"))));
}

TEST_F(LiveState, SoTheyDoIfOnlyOneWasAwayForAllOfHeartbeatTimeout) {
  Train({"a", "b", "c"});
  world_.Cut(machine("a") | machine("b"), lighthouse().machine(), 1500ms);
  world_.Cut(machine("c"), lighthouse().machine(), 2500ms);
  Run(5s);
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("c/0 was silent"), Not(HasSubstr("healing"))));
}

TEST_F(LiveState, IfMostReplicasDieTheRestDoNotWaitForThem) {
  Train({"a", "b", "c"});
  Kill("a");
  Kill("b");
  EXPECT_LT(RunUntilCommitBy({"c"}), 200ms);
}

TEST_F(LiveState, WhenAllMembersDrainOneHealsTheSpareThoughThatIsBelowMinReplicas) {
  settings().set_min_replicas(3);
  settings().set_max_replicas(3);
  Train({"a", "b", "c"});
  Start({"spare"});
  for (const char* name : {"a", "b", "c"}) trainer(name).RequestDrain();
  RunUntilExit({"a", "b", "c"});
  EXPECT_EQ(step("spare"), step("a"));
  Start({"y", "z"});
  RunUntilCommitBy({"spare", "y", "z"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
}

TEST_F(LiveState, TheLastHoldersDrainWaitsForASuccessorThatIsSettingUp) {
  Train({"a"});
  job_.Start("b").ranks[0]->quirks().setup = 3s;
  Run(100ms);
  EXPECT_EQ(lighthouse().Drain("a"), "");
  RunUntilExit({"a"});
  RunUntilCommitBy({"b"});
  EXPECT_GT(step("b"), step("a"));
}

TEST_F(LiveState, AndForOneThatIsHeldBack) {
  Train({"a", "b"});
  Spoil("b", Flaw::kHangs);
  RunUntilSaid("b has failed again, and is held back");
  Spoil("b", Flaw::kNone);
  Run(20s);
  trainer("a").RequestDrain();
  RunUntilExit({"a"});
  EXPECT_EQ(step("b"), step("a"));
}

TEST_F(LiveState, ButNotForEver) {
  Train({"a"});
  job_.Start("b").ranks[0]->quirks().setup = 1h;
  Run(100ms);
  trainer("a").RequestDrain();
  EXPECT_LT(RunUntilExit({"a"}), 16s);
}

TEST_F(LiveState, WithNoSuccessorADrainSaysWhatIsLost) {
  Train({"a", "b"});
  EXPECT_EQ(lighthouse().Drain("b"), "");
  EXPECT_THAT(lighthouse().Drain("a"), HasSubstr("only a has the state of step 1, and no other"));
}

TEST_F(LiveState, ARankThatIsToldToDrainWithNoLighthouseLeavesWithItsLastCommit) {
  Train({"a"});
  lighthouse().Kill();
  trainer("a").RequestDrain();
  EXPECT_LT(RunUntilExit({"a"}), 6s);
  EXPECT_EQ(trainer("a").fate(), Fate::kDrained);
  EXPECT_TRUE(trainer("a").rank().holds_committed_state());
}

TEST_F(LiveState, AJoinerWithAShorterLoopLeavesAlone) {
  spec().steps = 1'000'000;
  spec().run_id = "run";
  Train({"a", "b"});
  Run(1s);
  job_.Start("old");
  Spoil("old", Flaw::kShortLoop);
  RunUntilExit({"old"});
  RunUntilCommitBy({"a", "b"});
  EXPECT_THAT(Transcript(), HasSubstr("old trains until step 1, and a until step 1000000"));
}

TEST_F(LiveState, NorDoesItFinishTheRunIfTheLastHolderHasHandedOverToIt) {
  spec().steps = 1'000'000;
  spec().run_id = "run";
  Train({"a"});
  Run(1s);
  job_.Start("old").ranks[0]->quirks().setup = 1s;
  Spoil("old", Flaw::kShortLoop);
  trainer("a").RequestDrain();
  RunUntilExit({"a", "old"});
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("old was healed"), Not(HasSubstr("finished after"))));
}

TEST_F(LiveState, NewcomersThatTheRecordHasNoRoomForAreRefusedAndTheMembersGoOn) {
  cluster_.config.max_record_bytes = 6000;
  Train({"a", "b"});
  Names newcomers;
  for (int i = 0; i < 30; ++i) newcomers.push_back(absl::StrCat("newcomer", i));
  Start(newcomers);
  RunUntilExit({newcomers.back()});
  EXPECT_THAT(trainer(newcomers.back()).error(),
              Fails(StatusCode::kResourceExhausted, "may have 6000 bytes"));
  for (int i = 0; i < 100; ++i) {
    EXPECT_LE(cluster_.store().Peek(job_key()).size(), 6000);
    Run(10ms);
  }
  RunUntilCommitBy({"a", "b", newcomers.front()});
}

TEST_F(LiveState, AVetoBeforeTheLastCollectiveOutlastsAFailoverThatDropsItsRank) {
  Train({"a", "b"});
  const uint64_t vetoed = step("a");
  trainer("b").quirks().vetoes = 1;
  world_.Cut(machine("b"), lighthouse().machine(), 10s);
  Run(500ms);
  cluster_.StartLighthouse();
  RunUntilSaid(absl::StrCat("step ", vetoed, " was aborted"));
}

}  // namespace
}  // namespace lightship::sim
