// Stories of changes of quorum that are stored ahead, and of groups that outlast their epoch.

#include "lib/protocol/common/formats.h"
#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using protocol::Part;
using testing::HasSubstr;
using testing::Not;

class Prepared : public Story {
 protected:
  Prepared() {
    spec().joining.overlapped = true;
    spec().compute = 1s;
    spec().steady = true;
  }

  v1::JobRecord record() {
    return protocol::DecodeJobRecord(cluster_.store().Peek(job_key())).value();
  }

  // Has a and b train, and runs until the join of c is prepared.
  void PrepareJoin() {
    Train({"a", "b"});
    Start({"c"});
    RunUntil([&] { return record().has_prepared(); }, "a prepared change");
    Run(20ms);
  }

  void RunUntilCommitOn(const std::string& replica) {
    const uint64_t before = step(replica);
    RunUntil([&] { return step(replica) > before; }, "a commit", 10us);
  }

  // The store is down whenever a step ends.
  void ExpectAJoinToWaitForNoWrite() {
    PrepareJoin();
    for (const Part next : {Part::kHealer, Part::kContributor}) {
      const uint64_t epoch = plan("a").epoch();
      RunUntil([&] { return record().prepared().epoch() == epoch; }, "a prepared change");
      Run(20ms);
      RunUntil([&] { return trainer("a").rank().running(protocol::Group::kGradients) > 0; },
               "the end of the compute", 10us);
      TakeStoreDown(100ms);
      EXPECT_LT(RunUntil([&] { return plan("c").epoch() > epoch; }, "the next epoch"), 100ms);
      EXPECT_EQ(part("c"), next);
    }
  }

  void ExpectAllToGoOn() {
    RunUntilCommitBy({"a", "b", "c"});
    EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
    EXPECT_EQ(trainer("a").heals(), 0);
  }
};

TEST_F(Prepared, NeitherChangeOfAJoinWaitsForTheStore) { ExpectAJoinToWaitForNoWrite(); }

TEST_F(Prepared, NorWithAGlobalBatchAndAudits) {
  settings().clear_batches_per_replica();
  settings().set_global_batches(7);
  settings().set_audit_every(2);
  ExpectAJoinToWaitForNoWrite();
}

TEST_F(Prepared, AnotherNewcomerMakesForAnotherQuorumWhichIsStoredFirst) {
  PrepareJoin();
  Start({"d"});
  RunUntilSaid("with a and b, healing c and d");
  EXPECT_TRUE(world_.reached[static_cast<size_t>(Path::kPreparedStartDropped)]);
  RunUntilCommitBy({"c", "d"});
}

TEST_F(Prepared, ADrainInTheLastRoundIsStoredWithTheEnding) {
  PrepareJoin();
  trainer("b").RequestDrain();
  RunUntilExit({"b"});
  EXPECT_FALSE(record().has_prepared());
  RunUntilCommitBy({"a", "c"});
}

TEST_F(Prepared, AnAbortVoidsTheChange) {
  PrepareJoin();
  const uint64_t before = step("a");
  Kill("b");
  RunUntilSaid("starts at step " + std::to_string(before) + " with a\n");
  RunUntilCommitBy({"a", "c"});
}

TEST_F(Prepared, NothingIsPreparedForAReleasedTrainer) {
  spec().joining.chunks = false;
  Train({"a"});
  spec().joining.chunks = true;
  Start({"b"});
  RunUntilCommitBy({"b"});
  EXPECT_FALSE(world_.reached[static_cast<size_t>(Path::kStartedAsPrepared)]);
}

TEST_F(Prepared, ANewLighthouseEndsTheLastRoundCleanly) {
  PrepareJoin();
  cluster_.StartLighthouse();
  RunUntilSaid("starts at step");
  EXPECT_TRUE(world_.reached[static_cast<size_t>(Path::kPreparedEndingInherited)]);
  ExpectAllToGoOn();
}

TEST_F(Prepared, ANewLighthouseTakesUpAnEndingThatWasOnlyAnnounced) {
  PrepareJoin();
  const v1::Plan next = record().prepared().plan();
  trainer("b").quirks().doze = 500ms;
  RunUntilCommitOn("a");
  cluster_.StartLighthouse();
  RunUntil([&] { return plan("c").epoch() > 0; }, "c's first epoch");
  EXPECT_EQ(plan("c").SerializeAsString(), next.SerializeAsString());
  EXPECT_TRUE(world_.reached[static_cast<size_t>(Path::kPreparedChangeTakenUp)]);
  ExpectAllToGoOn();
}

TEST_F(Prepared, ANewLighthouseTakesUpAnEpochThatTheStoreNeverSawStart) {
  PrepareJoin();
  const uint64_t epoch = plan("a").epoch();
  world_.Cut(lighthouse().machine(), cluster_.store().machine(), 1500ms);
  RunUntil([&] { return plan("c").epoch() > 0; }, "c's first epoch");
  ASSERT_EQ(record().plan().epoch(), epoch);
  lighthouse().Kill();
  cluster_.StartLighthouse(1);
  RunUntilSaid("c was healed");
  EXPECT_EQ(plan("c").epoch(), epoch + 1);
  ExpectAllToGoOn();
}

TEST_F(Prepared, AMemberThatIsNamedAsAHolderWithADamagedUpdateServesNobody) {
  settings().set_ranks_per_replica(2);
  spec().sharding = JobSpec::Sharding::kManaged;
  PrepareJoin();
  trainer("b").quirks().broken_updates = 1;
  trainer("a").quirks().doze = trainer("a", 1).quirks().doze = 500ms;
  RunUntil([&] { return trainer("b").rank().position().damaged(); }, "the damage", 10us);
  cluster_.StartLighthouse();
  ExpectAllToGoOn();
  EXPECT_TRUE(world_.reached[static_cast<size_t>(Path::kNamedWithoutState)]);
}

class KeptGroups : public Story {
 protected:
  KeptGroups() {
    settings().set_ranks_per_replica(2);
    spec().sharding = JobSpec::Sharding::kManaged;
    spec().joining.overlapped = true;
  }

  int inside(const std::string& replica) {
    return trainer(replica).groups_used(protocol::Group::kReplica);
  }
  int across(const std::string& replica) {
    return trainer(replica).groups_used(protocol::Group::kGradients);
  }
};

TEST_F(KeptGroups, AJoinMakesOneNewLaneGroupAndNoneInsideAReplica) {
  Train({"a"});
  Train({"b"});
  EXPECT_EQ(plan("a").epoch(), 3);
  EXPECT_EQ(across("a"), 2);
  EXPECT_EQ(inside("a"), 1);
}

TEST_F(KeptGroups, TheGroupInsideAReplicaOutlastsAPeersDeathAndAFailover) {
  Train({"a", "b"});
  Kill("b");
  cluster_.StartLighthouse();
  RunUntilSaid("with a\n");
  RunUntilCommitBy({"a"});
  EXPECT_EQ(inside("a"), 1);
}

TEST_F(KeptGroups, ALaneGroupThatWasCancelledIsMadeAfreshForTheSameMembers) {
  Train({"a", "b"});
  trainer("b", 1).quirks().vetoes = 1;
  RunUntilSaid("starts at step");
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(across("a"), 2);
  EXPECT_EQ(plan("a").epoch(), 3);
}

TEST_F(KeptGroups, AGroupThatFailedOnOneRankIsKeptByNone) {
  Train({"a", "b"});
  trainer("b", 1).quirks().broken_updates = 1;
  RunUntilSaid("b was healed");
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(inside("b"), 2);
  EXPECT_EQ(inside("a"), 1);
  EXPECT_THAT(Transcript(), Not(HasSubstr("in the epoch before")));
}

TEST_F(KeptGroups, AReleasedTrainerKeepsNothingNorDoItsLanes) {
  Train({"a"});
  spec().joining.chunks = false;
  Train({"b"});
  EXPECT_EQ(inside("b"), 2);
  EXPECT_EQ(across("a"), 3);
  EXPECT_EQ(inside("a"), 1);
}

}  // namespace
}  // namespace lightship::sim
