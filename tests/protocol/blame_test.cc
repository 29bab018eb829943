// Stories of aborts that go on: whom they are held against, and when the job gives up.

#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using absl::StatusCode;
using test::Fails;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr int kAlways = 1'000'000;

using Retries = Story;

TEST_F(Retries, ACauseThatPassesIsWaitedOutWithPauses) {
  Train({"a", "b", "c"});
  const uint64_t epoch = plan("a").epoch();
  for (const char* name : {"a", "b", "c"}) Spoil(name, Flaw::kVetoes);
  Run(2min);
  EXPECT_THAT(plan("a").epoch() - epoch, AllOf(testing::Gt(30), testing::Lt(80)));
  for (const char* name : {"a", "b", "c"}) Spoil(name, Flaw::kNone);
  EXPECT_LT(RunUntilCommitBy({"a", "b", "c"}), 2500ms);
  EXPECT_THAT(Transcript(), AllOf(Not(HasSubstr("held back")), Not(HasSubstr("healing"))));
}

TEST_F(Retries, ACauseThatStaysFailsTheJobAfterRetryTimeout) {
  settings().set_retry_timeout_ms(60'000);
  Train({"a", "b"});
  for (const char* name : {"a", "b"}) Spoil(name, Flaw::kVetoes);
  EXPECT_THAT(RunUntilExit({"a", "b"}), AllOf(testing::Ge(60s), testing::Lt(63s)));
  EXPECT_THAT(trainer("a").error(), Fails(StatusCode::kAborted, "(retry_timeout), lastly: "));
}

TEST_F(Retries, MaxRetriesStillCountsIfItIsSet) {
  settings().set_min_replicas(2);
  settings().set_max_retries(4);
  settings().set_max_retries_unset(false);
  Train({"a", "b"});
  trainer("b").quirks().vetoes = kAlways;
  RunUntilExit({"a", "b"});
  for (const char* name : {"a", "b"}) {
    EXPECT_THAT(trainer(name).error(),
                Fails(StatusCode::kAborted, "4 times in a row (max_retries), lastly: b/0 vetoed"));
  }
  Train({"a", "b"});
}

TEST_F(Retries, DeathsDoNotCountTowardsMaxRetries) {
  settings().set_min_replicas(2);
  settings().set_max_retries(2);
  settings().set_max_retries_unset(false);
  Train({"a", "b"});
  for (int crash = 0; crash < 5; ++crash) {
    Kill("b");
    Start({"b"});
    RunUntilSaid("with a and b");
  }
  RunUntilCommitBy({"a", "b"});
}

TEST_F(Retries, AMismatchWithNoMajorityFailsQuickly) {
  Train({"a", "b"});
  Spoil("b", Flaw::kOtherCollectives);
  EXPECT_LT(RunUntilExit({"a", "b"}), 2s);
  EXPECT_THAT(trainer("a").error(), Fails(StatusCode::kAborted, "allreduce of 9"));
}

TEST_F(Retries, AnOutageBetweenAllReplicasIsWaitedOutIfNoneMayTrainAlone) {
  settings().set_min_replicas(2);
  Train({"a", "b", "c"});
  world_.Cut(~Machines{0}, ~Machines{0}, 5min, Traffic::kSmallData);
  Run(5min);
  EXPECT_LT(RunUntilCommitBy({"a", "b", "c"}), 3s);
  EXPECT_THAT(Transcript(), Not(HasSubstr("healing")));
}

using Blame = Story;

TEST_F(Blame, AReplicaThatAlwaysVetoesIsHeldBackAndGetsOneTryEachTime) {
  Train({"a", "b"});
  Spoil("b", Flaw::kVetoes);
  RunUntilSaid("b was blamed for three aborts in a row, and is held back for 1 s: b/0 vetoed");
  for (int again = 0; again < 3; ++again) {
    EXPECT_EQ(role("b"), protocol::ReplicaStatus::Role::kHeldBack);
    EXPECT_LT(RunUntilCommitBy({"a"}), 200ms);
    RunUntilSaid("b was blamed for an abort again");
  }
  Spoil("b", Flaw::kNone);
  EXPECT_GT(RunUntilCommitBy({"b"}), 7500ms);
}

TEST_F(Blame, OfALinksTwoEndsOnlyOneIsHeldBack) {
  Train({"a", "b"});
  trainer("a").quirks().broken_links = kAlways;
  RunUntilSaid("b was blamed");
  RunUntilCommitBy({"a"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("a was blamed")));
}

TEST_F(Blame, AMajorityOutvotesOtherCodeEvenOnThePrimary) {
  Train({"a", "b", "c"});
  Spoil("a", Flaw::kOtherCollectives);
  RunUntilExit({"a"});
  EXPECT_THAT(trainer("a").error(),
              Fails(StatusCode::kFailedPrecondition, "a keeps running other collectives"));
  RunUntilCommitBy({"b", "c"});
}

TEST_F(Blame, AnEarlierDeathDoesNotMakeAFirstMismatchFinal) {
  Train({"a", "b", "c"});
  Kill("c");
  Start({"c"});
  trainer("c").quirks().other_shapes = 3;
  RunUntilSaid("c was blamed");
  RunUntilCommitBy({"a", "b", "c"});
}

TEST_F(Blame, BetweenTwoTheNewcomerGetsTheError) {
  settings().set_audit_every(1);
  Train({"a"});
  for (const Flaw flaw : {Flaw::kOtherCollectives, Flaw::kBadMemory}) {
    const std::string name = absl::StrCat("flawed", static_cast<int>(flaw));
    Start({name});
    Spoil(name, flaw);
    RunUntilExit({name});
    EXPECT_EQ(trainer(name).fate(), Fate::kError);
    RunUntilCommitBy({"a"});
  }
}

TEST_F(Blame, AStallWithNoSuspectIsTracedToTheReplicaThatLosesLargePackets) {
  Train({"a", "b", "c"});
  world_.Cut(machine("a"), ~Machines{0}, 1h, Traffic::kLargeData);
  EXPECT_LT(RunUntilSaid("a cannot exchange data with b and c"), 14s);
  EXPECT_LT(RunUntilCommitBy({"b", "c"}), 200ms);
}

// Only what c sends is lost, so it may get a result that the others lack, and run ahead of them.
TEST_F(Blame, ThoseWhoWaitInsideACollectiveAreNoStragglers) {
  spec().logs_between_steps = true;
  spec().compute = 2s;
  Train({"a", "b", "c"});
  for (int strike = 0; strike < 20; ++strike) {
    Run(world_.random.Between(0s, 2s));
    world_.Cut(machine("c"), ~Machines{0}, 20s, Traffic::kLargeData);
    Run(20s);
    EXPECT_THAT(Transcript(), AllOf(HasSubstr("c cannot exchange"), Not(HasSubstr("kept the"))));
    RunUntilCommitBy({"a", "b", "c"});
    Run(3min);
  }
}

TEST_F(Blame, AJoinerBehindAFirewallStallsNoStepAndIsToldInTheEnd) {
  settings().set_retry_timeout_ms(60'000);
  Train({"a", "b"});
  const uint64_t epoch = plan("a").epoch();
  job_.Start("c");
  world_.Cut(~Machines{0}, machine("c"), 1h, Traffic::kSmallData);
  EXPECT_GE(RunUntilExit({"c"}), 60s);
  EXPECT_THAT(trainer("c").error(), Fails(StatusCode::kAborted, "c has kept failing for 60 s"));
  EXPECT_EQ(plan("a").epoch(), epoch);
}

TEST_F(Blame, AReplicaThatIsAlwaysTooSlowStaysOutForManyTimesWhatItCosts) {
  Train({"a", "b"});
  Spoil("b", Flaw::kHangs);
  RunUntilSaid("b has failed again, and is held back");
  EXPECT_GT(RunUntilSaid("healing b"), 20 * 5s);
}

TEST_F(Blame, OneThatDiesInEachHealIsHeldBackAcrossItsRestarts) {
  spec().heal = 1s;
  Train({"a"});
  job_.on_exit = [&](Trainer&) { world_.After(10ms, nullptr, [&] { job_.Start("b"); }); };
  Start({"b"});
  Spoil("b", Flaw::kDiesInHeals);
  Run(2min);
  EXPECT_THAT(job_.replicas().at("b").launches, AllOf(testing::Gt(2), testing::Lt(8)));
}

TEST_F(Blame, AFirstFailureIsFreeAndSoIsOneAfterALongSpell) {
  Train({"a", "b"});
  for (int failure = 0; failure < 3; ++failure) {
    world_.Freeze(trainer("b"), 3s);
    Run(3min);
  }
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("was silent"), Not(HasSubstr("held back"))));
}

TEST_F(Blame, AHeldReplicaIsLetInWhenMinReplicasNeedsIt) {
  settings().set_min_replicas(2);
  Train({"a", "b", "c"});
  Spoil("c", Flaw::kHangs);
  RunUntilSaid("c has failed again, and is held back");
  Spoil("c", Flaw::kNone);
  Run(15s);
  Kill("b");
  EXPECT_LT(RunUntilCommitBy({"a", "c"}), 1s);
  // It has proved itself, so a newcomer does not take its place.
  Start({"d"});
  EXPECT_LT(RunUntilCommitBy({"a", "c", "d"}), 1s);
}

TEST_F(Blame, AFaultThatAllShareIsNotPinnedOnTheLatestJoiner) {
  settings().set_min_replicas(2);
  settings().set_retry_timeout_ms(60'000);
  Train({"a", "b"});
  Kill("b");
  for (const char* name : {"a", "b"}) Spoil(name, Flaw::kVetoes);
  Start({"b"});
  RunUntilExit({"a", "b"});
  EXPECT_THAT(trainer("b").error(), Fails(StatusCode::kAborted, "times in a row"));
}

TEST_F(Blame, UnreachableJoinersCannotTakeTurnsAtDelayingTheStart) {
  settings().set_heartbeat_timeout_ms(5000);
  Start({"a", "b", "c"});
  for (const char* name : {"x", "y"}) {
    job_.Start(name);
    world_.Cut(machine(name), ~Machines{0}, 1h, Traffic::kSmallData);
    Run(2s);
  }
  EXPECT_LT(RunUntilCommitBy({"a", "b", "c"}), 25s);
}

TEST_F(Blame, AProcessThatStartsAfterItsNamesHoldGetsATry) {
  settings().set_retry_timeout_ms(1000);
  Train({"a"});
  for (int crash = 0; crash < 4; ++crash) {
    Start({"b"});
    Spoil("b", Flaw::kDiesInHeals);
    RunUntilExit({"b"});
    Run(2min);
  }
  Spoil("b", Flaw::kNone);
  Train({"b"});
}

TEST_F(Blame, TimeThatTheOthersSpendEvaluatingIsNotChargedToADeath) {
  settings().set_straggler_timeout_ms(60'000);
  Train({"a"});
  for (int death = 0; death < 2; ++death) {
    Train({"b"});
    trainer("a").quirks() = {.hang = 20s, .hang_between_steps = true, .extends_deadline = true};
    Run(1s);
    Kill("b");
    Run(40s);
    EXPECT_THAT(Transcript(), Not(HasSubstr("held back")));
  }
}

}  // namespace
}  // namespace lightship::sim
