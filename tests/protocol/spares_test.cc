// Stories of hot spares.

#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using protocol::Part;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class HotSpare : public Story {
 protected:
  HotSpare() { settings().set_max_replicas(2); }

  // Runs until the replica has applied an update as a hot spare. Clears the transcript.
  void Follow(const std::string& replica, Joining joining = {}) {
    joining.hot_spare = true;
    spec().joining = joining;
    Start({replica});
    RunUntil([&] { return part(replica) == Part::kSpare; }, replica + " follows");
    const uint64_t first = step(replica);
    RunUntil([&] { return step(replica) > first; }, "an update");
    Transcript();
  }
};

TEST_F(HotSpare, AppliesEveryUpdateWithoutBatchesOrWrites) {
  Train({"a", "b"});
  Follow("s");
  const std::string record = cluster_.store().Peek(job_key());
  RunUntil([&] { return step("s") == 50; }, "step 50");
  EXPECT_THAT(trainer("s").rank().batches(), IsEmpty());
  EXPECT_TRUE(trainer("s").rank().holds_committed_state());
  EXPECT_EQ(plan("s").batches_per_step(), 2);
  EXPECT_EQ(cluster_.store().Peek(job_key()), record);
}

TEST_F(HotSpare, TakesADeadMembersBatchesInTheRetryWithNoHeal) {
  settings().set_min_replicas(2);
  Train({"a", "b"});
  Follow("s");
  const uint64_t before = step("s");
  Kill("b");
  RunUntilCommitBy({"s"});
  EXPECT_EQ(step("s"), before + 1);
  EXPECT_EQ(plan("s").holders(), 2);
  EXPECT_THAT(Transcript(), Not(HasSubstr("heal")));
}

TEST_F(HotSpare, CarriesTheJobOnWhenAllTheContributorsDie) {
  Train({"a", "b"});
  Follow("s");
  Kill("a");
  Kill("b");
  RunUntilCommitBy({"s"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
}

TEST_F(HotSpare, LetsTheOnlyContributorDrainWithNoHandover) {
  settings().set_max_replicas(1);
  Train({"a"});
  Follow("s");
  trainer("a").RequestDrain();
  RunUntilCommitBy({"s"});
  EXPECT_EQ(trainer("a").fate(), Fate::kDrained);
  EXPECT_THAT(Transcript(), testing::AllOf(Not(HasSubstr("heal")), Not(HasSubstr("aborted"))));
}

TEST_F(HotSpare, AMemberThatComesBackBecomesTheSpare) {
  spec().joining.hot_spare = true;
  Start({"a", "b", "s"});
  RunUntilCommitBy({"a", "b"});
  Kill("a");
  RunUntilCommitBy({"s"});
  Follow("a", {.rolling = true});
  EXPECT_EQ(part("s"), Part::kContributor);
  EXPECT_EQ(trainer("a").rolling_starts(), 1);
}

TEST_F(HotSpare, StaysThroughAnyNumberOfRetries) {
  Train({"a", "b"});
  Follow("s");
  const int heals = trainer("s").heals();
  trainer("a").quirks().vetoes = trainer("b").quirks().vetoes = 5;
  RunUntilCommitBy({"a"});
  RunUntilCommitBy({"a"});
  EXPECT_EQ(part("s"), Part::kSpare);
  EXPECT_EQ(trainer("s").heals(), heals);
  EXPECT_THAT(Transcript(), Not(HasSubstr("heal")));
}

TEST_F(HotSpare, AColdSpareWaitsBesideItAndChangesNoEpoch) {
  Train({"a", "b"});
  Follow("s");
  const uint64_t epoch = plan("a").epoch();
  spec().joining = {};
  Start({"c"});
  Run(10s);
  EXPECT_EQ(plan("a").epoch(), epoch);
  EXPECT_EQ(plan("c").epoch(), 0);
}

TEST_F(HotSpare, FollowsReleasedTrainers) {
  spec().joining.chunks = false;
  Train({"a", "b"});
  Follow("s");
  EXPECT_FALSE(plan("s").chunks());
  Kill("a");
  RunUntilCommitBy({"b", "s"});
}

TEST_F(HotSpare, ItsWaitDoesNotMakeStragglersOfContributorsWithALongStep) {
  Train({"a", "b"});
  Follow("s");
  Run(20ms);
  trainer("a").quirks().hang = trainer("b").quirks().hang = 1min;
  Run(2min);
  EXPECT_THAT(Transcript(), IsEmpty());
}

TEST_F(HotSpare, IsAuditedAndHasASay) {
  settings().set_audit_every(10);
  Train({"a", "b"});
  Follow("s");
  RunUntil([&] { return step("s") == 8; }, "s no longer counts as just healed");
  trainer("b").FlipBit();
  RunUntilSaid("the state of b differs from the majority's");
  RunUntilCommitBy({"s"});
}

}  // namespace
}  // namespace lightship::sim
