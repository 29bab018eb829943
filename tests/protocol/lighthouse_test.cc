// Stories of lighthouses and stores that fail.

#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using absl::StatusCode;
using test::Fails;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class Election : public Story {
 protected:
  Election() {
    cluster_.StartLighthouse(0);
    RunUntilSaid("leading, in term 1");
    cluster_.StartLighthouse(1);
    RunUntilSaid("standing by: the leader is at L0");
  }
};

TEST_F(Election, AStandbyLeavesALiveLeaderAloneAndSendsRanksToIt) {
  Train({"a", "b", "c", "d"});
  Run(1min);
  EXPECT_TRUE(lighthouse(0).core().leading());
  EXPECT_FALSE(lighthouse(1).core().leading());
}

TEST_F(Election, AStandbyTakesOverAfterTheLeaseAndTheEpochGoesOn) {
  Train({"a", "b"});
  lighthouse(0).Kill();
  EXPECT_GT(RunUntilSaid("leading, in term 2"), 1s);
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(Transcript(), "leading, in term 2\n");
}

TEST_F(Election, ALeaderThatResignsHandsOverAtOnce) {
  lighthouse(0).Resign();
  EXPECT_LT(RunUntilSaid("leading, in term 2"), 400ms);
  EXPECT_FALSE(lighthouse(0).alive());
}

TEST_F(Election, ANewProcessInTheLeadersSeatDoesNotWaitForTheLease) {
  cluster_.StartLighthouse(0);
  EXPECT_LT(RunUntilSaid("leading, in term 2"), 100ms);
}

TEST_F(Election, AFrozenLeaderStepsDownWhenItThaws) {
  Train({"a", "b"});
  world_.Freeze(lighthouse(0), 20s);
  Run(25s);
  EXPECT_FALSE(lighthouse(0).core().leading());
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(plan("a").epoch(), 2);
}

TEST_F(Election, RanksLeaveALeaderThatIsCutOffFromTheStoreForItsSuccessor) {
  Train({"a", "b"});
  world_.Cut(lighthouse(0).machine(), cluster_.store().machine(), 1h);
  RunUntilSaid("leading, in term 2");
  Run(10s);
  EXPECT_TRUE(lighthouse(0).core().leading());
  EXPECT_EQ(lighthouse(1).core().Status().at(0).quorum, 2);
}

using Failover = Story;

TEST_F(Failover, AStepInDoubtIsCommittedSinceTheOldLeaderMayHave) {
  Train({"a", "b"});
  // Only b hears the next verdict.
  world_.Cut(lighthouse().machine(), trainer("a").machine(), 300ms);
  RunUntilCommitBy({"b"});
  trainer("a").BreakStream(/*rank_gone=*/false);
  world_.Freeze(trainer("b"), 20s);
  EXPECT_EQ(step("a") + 1, step("b"));
  cluster_.StartLighthouse();
  RunUntilCommitBy({"a"});
  EXPECT_EQ(trainer("a").model().chain, trainer("b").model().chain);
  EXPECT_THAT(Transcript(), HasSubstr("b did not report to a new lighthouse"));
}

TEST_F(Failover, ADroppedRanksRefusalIsLostAndItIsHealed) {
  Train({"a", "b"});
  trainer("b").quirks().broken_links = 1;
  world_.Cut(trainer("b").machine(), lighthouse().machine(), 10s);
  cluster_.StartLighthouse();
  RunUntilCommitBy({"a", "b"});
  EXPECT_TRUE(world_.reached[static_cast<size_t>(Path::kFalseForDroppedRank)]);
}

TEST_F(Failover, APausedLighthouseDropsNobody) {
  Train({"a", "b"});
  world_.Freeze(lighthouse(), 30s);
  Run(35s);
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(Transcript(), "");
}

TEST_F(Failover, ARankIsNotLeftWaitingForASiblingThatWasRestartedUnseen) {
  settings().set_ranks_per_replica(2);
  spec().sharding = JobSpec::Sharding::kManaged;
  Train({"a", "b"});
  trainer("b", 1).quirks() = {.hang = 1h, .hang_between_steps = true};
  Run(1s);
  // b/0 waits for it in the replica's group, and hears nothing while the job goes on without b.
  world_.Cut(trainer("b", 0).machine(), lighthouse().machine(), 20s);
  world_.Cut(lighthouse().machine(), trainer("b", 0).machine(), 20s);
  trainer("b", 1).Kill(/*silently=*/true);
  Run(10s);
  EXPECT_EQ(trainer("b", 0).rank().running(protocol::Group::kReplica), 1);
  cluster_.StartLighthouse();
  job_.StartRank(job_.replicas().at("b"), 1);
  RunUntilCommitBy({"a", "b"});
}

TEST_F(Failover, AJobLoadsEvenIfItsFirstRankLeavesWhileTheRecordIsRead) {
  Start({});
  // The rank gives up on its stream, so the lighthouse finds the hello and the hang-up together.
  world_.Freeze(lighthouse(), 4s);
  Start({"a"});
  Run(3s);
  Kill("a");
  Run(2s);
  Train({"b"});
}

TEST_F(Failover, TrainersMayStartBeforeTheLighthouse) {
  job_.Start("a");
  Run(1min);
  cluster_.StartLighthouse();
  EXPECT_LT(RunUntilCommitBy({"a"}), 2s);
}

TEST_F(Failover, ARankGivesUpAfterLighthouseTimeoutAndDoesNotGuess) {
  spec().lighthouse_timeout = 20s;
  Train({"a"});
  lighthouse().Kill();
  EXPECT_GE(RunUntilExit({"a"}), 19s);
  EXPECT_THAT(trainer("a").error(), Fails(StatusCode::kDeadlineExceeded, "lighthouse_timeout"));
}

using StoreFaults = Story;

TEST_F(StoreFaults, WhileItIsDownStepsCommitAndJoinsArePutOff) {
  Train({"a", "b"});
  TakeStoreDown(1min);
  Start({"c"});
  Run(50s);
  EXPECT_LT(RunUntilCommitBy({"a", "b"}), 200ms);
  EXPECT_EQ(plan("c").epoch(), 0);
  RunUntilCommitBy({"c"});
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("the store works again"), Not(HasSubstr("aborted"))));
}

TEST_F(StoreFaults, AnAbortStallsTheJobUntilItIsBack) {
  Train({"a", "b"});
  TakeStoreDown(1min);
  Kill("b");
  Run(30s);
  EXPECT_THAT(lighthouse().core().Status().at(0).waiting_for, HasSubstr("waiting for the store"));
  EXPECT_GE(RunUntilCommitBy({"a"}), 30s);
}

TEST_F(StoreFaults, ALiveLeaderWritesAWipedRecordBack) {
  Train({"a", "b"});
  cluster_.store().Wipe();
  Kill("b");
  RunUntilCommitBy({"a"});
  EXPECT_OK(protocol::DecodeJobRecord(cluster_.store().Peek(job_key())));
}

TEST_F(StoreFaults, AfterAWipeANewLeaderMovesAboveTheRanksAndKeepsTheirState) {
  Train({"a", "b"});
  Run(1s);
  cluster_.store().Wipe();
  cluster_.StartLighthouse();
  const uint64_t reached = step("a");
  Run(10s);
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("leading, in term 2"),
                                  HasSubstr(absl::StrCat("epoch 3 starts at step ", reached))));
  RunUntilCommitBy({"a", "b"});
}

TEST_F(StoreFaults, ADamagedJobRecordIsLeftUntouchedAndTrainersWaitForItsRepair) {
  Train({"a"});
  const std::string whole = cluster_.store().Peek(job_key());
  const std::string cut_short = whole.substr(0, whole.size() / 2);
  cluster_.store().Poke(job_key(), cut_short);
  cluster_.StartLighthouse();
  Start({"b"});
  Run(30s);
  EXPECT_THAT(trainer("b").error(), Fails(StatusCode::kDataLoss, "left untouched"));
  EXPECT_EQ(cluster_.store().Peek(job_key()), cut_short);
  cluster_.store().Poke(job_key(), whole);
  RunUntilCommitBy({"a"});
}

TEST_F(StoreFaults, ARecordWithMoreMembersThanTheRosterHoldsLosesOnlyTheExtraOnes) {
  // The roster has room for 64 replicas of this size, and remembers 128 more names.
  constexpr int kRoom = 192;
  v1::JobRecord record;
  record.set_job(spec().job);
  record.set_history(1);
  *record.mutable_settings() = settings();
  record.mutable_settings()->set_ranks_per_replica(protocol::kMaxRanksPerReplica);
  v1::Plan& plan = *record.mutable_plan();
  plan.set_history(1);
  plan.set_epoch(1);
  plan.set_members(kRoom + 1);
  plan.set_holders(kRoom + 1);
  for (int index = 0; index <= kRoom; ++index) {
    v1::Member& member = *record.add_members();
    member.set_replica(absl::StrCat(index));
    member.set_index(index);
    while (member.ranks_size() < int{protocol::kMaxRanksPerReplica}) member.add_ranks();
  }
  cluster_.store().Poke(job_key(), protocol::Encode(record));
  Start({"a"});
  RunUntil([&] { return !lighthouse().core().Status().empty(); }, "the job to load");
  EXPECT_EQ(lighthouse().core().Status().at(0).replicas.size(), kRoom);
}

TEST_F(StoreFaults, AnOldCopyOfTheRecordLeavesNoRankWaitingForEver) {
  settings().set_ranks_per_replica(2);
  Train({"a"});
  const std::string old_copy = cluster_.store().Peek(job_key());
  // a/0 hears that the epoch has ended. a/1 does not, so its replica cannot ask to join.
  world_.Cut(trainer("a", 1).machine(), lighthouse().machine(), 5s);
  world_.Cut(lighthouse().machine(), trainer("a", 1).machine(), 5s);
  Run(4s);
  lighthouse().Kill();
  cluster_.store().Poke(job_key(), old_copy);
  cluster_.StartLighthouse();
  RunUntil([&] { return !trainer("a", 1).alive(); }, "an answer to a/1");
  EXPECT_THAT(trainer("a", 1).error(), Fails(StatusCode::kUnknown, "cannot be learned"));
  // The store has gone back and lost the first ending, so the epoch is bound to get a second.
  std::erase_if(world_.violations, [](const Violation& violation) {
    return violation.promise == kEndingStands || violation.promise == kNoNeedlessError ||
           violation.promise == kEpochsGrow;
  });
}

TEST_F(StoreFaults, ADamagedLeaderRecordIsLeftUntouched) {
  cluster_.store().Poke(protocol::kLeaderKey, "this is no leader record");
  cluster_.StartLighthouse();
  Run(10s);
  EXPECT_FALSE(lighthouse().core().leading());
  EXPECT_THAT(lighthouse().core().store_status(), Fails(StatusCode::kDataLoss, "damaged"));
  EXPECT_EQ(cluster_.store().Peek(protocol::kLeaderKey), "this is no leader record");
}

}  // namespace
}  // namespace lightship::sim
