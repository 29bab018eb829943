// Slow replicas in a whole job. The simulator's checkers see to it that every step has the lowest
// unused batches, each once, and that no plan is announced before it is stored.
#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// Four replicas that share 40 batches.
class SlowReplica : public Story {
 protected:
  SlowReplica() {
    settings().set_batches_per_replica(0);
    settings().set_global_batches(40);
  }

  void TrainAll() {
    Train({"a", "b", "c", "d"});
    for (const char* name : {"a", "b", "c", "d"}) SetBatchTime(name, 10ms);
    RunSteps(20);
  }

  void SetBatchTime(const std::string& replica, Duration time) {
    for (Trainer* rank : job_.replicas().at(replica).ranks) {
      rank->quirks().batch_time = [time] { return time; };
    }
  }

  Duration RunSteps(uint64_t count) {
    const uint64_t until = step("a") + count;
    return RunUntil([&] { return step("a") >= until; }, "some steps", 1ms);
  }

  protocol::JobStatus status() { return lighthouse().core().Status().at(0); }

  std::vector<uint32_t> shares() {
    std::vector<uint32_t> shares;
    for (const protocol::ReplicaStatus& each : status().replicas) shares.push_back(each.batches);
    return shares;
  }
};

TEST_F(SlowReplica, IsNamedWithinTenStepsWithItsCostAndKeepsAnEvenShare) {
  TrainAll();
  SetBatchTime("c", 30ms);
  RunSteps(10);
  EXPECT_EQ(Transcript(),
            "c is slow: it takes 30 ms a batch, 3.0 times as long as the typical replica, and the "
            "others wait 200 ms in each step\n");
  EXPECT_DOUBLE_EQ(status().replicas[2].slowdown, 3);
  EXPECT_EQ(status().wait_for_slow, 200ms);
  RunSteps(30);
  EXPECT_THAT(shares(), ElementsAre(10, 10, 10, 10));

  SetBatchTime("c", 10ms);
  RunSteps(10);
  EXPECT_EQ(Transcript(), "c is no longer slow, at 10 ms a batch\n");
  EXPECT_EQ(status().wait_for_slow, 0s);
}

TEST_F(SlowReplica, IsAsSlowAsItsSlowestRankAndCostsNothingOnceItHasGone) {
  settings().set_ranks_per_replica(2);
  TrainAll();
  trainer("b", 1).quirks().batch_time = [] { return 20ms; };
  RunUntilSaid("b is slow");
  Kill("b");
  RunSteps(2);
  EXPECT_EQ(status().replicas[1].slowdown, 0);
  EXPECT_EQ(status().wait_for_slow, 0s);
}

TEST_F(SlowReplica, IsFoundBesideReleasedTrainersWhichGiveNoTime) {
  Train({"a", "b", "c", "d"});
  SetBatchTime("a", 10ms);
  SetBatchTime("d", 30ms);
  RunSteps(20);
  EXPECT_THAT(Transcript(), testing::MatchesRegex("d is slow[^\n]*\n"));
  EXPECT_EQ(status().replicas[1].batch_time, 0s);
}

class BalanceBySpeed : public SlowReplica {
 protected:
  BalanceBySpeed() { settings().set_balance_by_speed(true); }
};

TEST_F(BalanceBySpeed, ReachesTheSummedSpeedsWithNoAbortAndGoesBack) {
  TrainAll();
  EXPECT_EQ(Transcript(), "");
  SetBatchTime("c", 30ms);
  RunSteps(12);
  EXPECT_THAT(shares(), ElementsAre(12, 12, 4, 12));
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("by speed, the batches are 4 for c, 12 for a"),
                                  Not(HasSubstr("aborted"))));
  // At the summed speeds a step takes 120 ms.
  EXPECT_GT(100 * 120ms / InSeconds(RunSteps(100)), 0.9s);
  EXPECT_EQ(Transcript(), "");
  EXPECT_DOUBLE_EQ(status().replicas[2].slowdown, 3);
  EXPECT_EQ(status().wait_for_slow, 0s);

  SetBatchTime("c", 10ms);
  RunSteps(12);
  EXPECT_THAT(shares(), ElementsAre(10, 10, 10, 10));
}

TEST_F(BalanceBySpeed, OutlastsAVetoADeathAndAJoin) {
  TrainAll();
  SetBatchTime("c", 30ms);
  RunSteps(12);
  trainer("a").quirks().vetoes = 1;
  RunSteps(3);
  EXPECT_THAT(shares(), ElementsAre(12, 12, 4, 12));
  Kill("d");
  RunSteps(3);
  EXPECT_THAT(shares(), ElementsAre(18, 17, 5, 0));
  Train({"d"});
  EXPECT_THAT(shares(), ElementsAre(12, 12, 4, 12));
}

TEST_F(BalanceBySpeed, WaitsForTheStoreAndTrainsMeanwhile) {
  TrainAll();
  TakeStoreDown(20s);
  SetBatchTime("c", 30ms);
  EXPECT_LT(RunSteps(50), 16s);
  EXPECT_THAT(shares(), ElementsAre(10, 10, 10, 10));
  RunUntilSaid("4 for c");
}

TEST_F(BalanceBySpeed, ANewLeaderKeepsTheSharesAndNamesTheReplicaAgain) {
  TrainAll();
  SetBatchTime("c", 30ms);
  RunSteps(12);
  const uint64_t epoch = plan("a").epoch();
  cluster_.StartLighthouse();
  RunUntilSaid("c is slow");
  RunSteps(20);
  EXPECT_EQ(plan("a").epoch(), epoch);
  SetBatchTime("c", 10ms);
  RunSteps(12);
  EXPECT_THAT(shares(), ElementsAre(10, 10, 10, 10));
}

}  // namespace
}  // namespace lightship::sim
