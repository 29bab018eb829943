// Replicas come and go. A Job checks every history against a single process when it is destroyed.

#include <map>
#include <set>

#include "tests/cases/case.h"
#include "tests/support/log_capture.h"

namespace lightship::test {
namespace {

using Membership = InBothHealModes;
INSTANTIATE_IN_BOTH_HEAL_MODES(Membership);

TEST_P(Membership, AveragesDivideByTheContributorsAsTheQuorumShrinksGrowsAndSwaps) {
  Job job(Job::kThreads, With({.batches_per_replica = 2}));
  StartAll(job, {"a", "b", "c"});
  job.Kill("b");
  job.Kill("c");
  job.AwaitCommit({"a"});
  job.Start({"b", "c"});
  job.AwaitCommit({"a", "b", "c"});

  // The quorum has the same size before and after, with its first member replaced.
  job.Hold({"a", "b", "c"});
  job.Start({"d"});
  lighthouse_.AwaitRole("d", Role::kWaiting);
  job.Kill("a");
  job.Resume({"b", "c"});
  job.Finish({"b", "c", "d"});
}

TEST_P(Membership, BelowMinReplicasTheJobWaitsSaysWhyAndHealsANewcomer) {
  const LogCapture log;
  Job job(Job::kThreads, With({.min_replicas = 2}));
  StartAll(job, {"a", "b"});
  const int64_t step = job.Hold({"a", "b"});
  const std::string reason = "waiting for 1 more replica (have 1, need 2: min_replicas)";
  const size_t said_before = log.Lines("a/0: " + reason).size();
  job.Kill("b");
  job.Resume({"a"});
  Await("the reason", [&] {
    return lighthouse_.status().waiting_for == reason &&
           log.Lines("a/0: " + reason).size() > said_before;
  });
  EXPECT_EQ(lighthouse_.status().step, step);
  EXPECT_EQ(job.events("a", Kind::kCommitted).back().step, step - 1);

  job.Start({"c"});
  const Event first = job.AwaitEvent("c", Kind::kBegan);
  EXPECT_EQ(first.step, step);
  EXPECT_TRUE(first.contributing) << "min_replicas needs it at once, in either mode";
  job.Finish({"a", "c"});
}

TEST_P(Membership, ASecondSetThatArrivesInMidStepJoinsTheFirstHistory) {
  Job job(Job::kThreads, With({.min_replicas = 2}));
  StartAll(job, {"d", "e", "f"});
  const int64_t step = job.Hold({"d", "e", "f"});
  const Names late = {"a", "b", "c"};
  job.Start(late);
  for (const std::string& name : late) lighthouse_.AwaitRole(name, Role::kWaiting);
  job.Resume({"d", "e", "f"});
  for (const std::string& name : late) EXPECT_GT(job.AwaitEvent(name, Kind::kBegan).step, step);
  job.Finish({"a", "b", "c", "d", "e", "f"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
}

TEST_P(Membership, ASecondSetThatArrivesBetweenEpochsJoinsTheFirstHistory) {
  Job job(Job::kThreads, With({.min_replicas = 2}));
  const Names early = {"d", "e", "f"};
  StartAll(job, early);
  const int64_t step = job.Hold(early);
  job.Give("d", {Point::kStarted, Action::kVeto});
  for (const std::string& name : early) job.Give(name, {Point::kBeforeStart, Action::kPause});
  job.Resume(early);
  for (const std::string& name : early) job.AwaitEvent(name, Kind::kAborted);

  // No epoch is running, and the only replicas that ask for one are enough to form it.
  const Names late = {"a", "b", "c"};
  job.Start(late);
  for (const std::string& name : late) lighthouse_.AwaitRole(name, Role::kWaiting);
  job.Resume(early);
  for (const std::string& name : late) EXPECT_GT(job.AwaitEvent(name, Kind::kBegan).step, step);
  job.Finish({"a", "b", "c", "d", "e", "f"});
}

TEST_P(Membership, ReplicasWithDifferentInitialWeightsAreEqualAfterOneStep) {
  Job job(Job::kThreads, With({.min_replicas = 3}), {.steps = 1});
  job.Start({"a", "b", "c"});
  std::set<uint64_t> before;
  std::set<uint64_t> after;
  for (const char* name : {"a", "b", "c"}) {
    EXPECT_EQ(job.Wait(name), 0);
    before.insert(job.AwaitEvent(name, Kind::kConnected).hash);
    after.insert(job.AwaitEvent(name, Kind::kCommitted).hash);
  }
  EXPECT_THAT(before, SizeIs(3));
  EXPECT_THAT(after, SizeIs(1));
}

TEST_P(Membership, ASpareWaitsAndTakesTheNextFreePlace) {
  Job job(Job::kThreads, With({.max_replicas = 2}));
  StartAll(job, {"b", "c"});
  job.Start({"a"});
  lighthouse_.AwaitRole("a", Role::kWaiting);
  const Event before = job.AwaitCommit({"b", "c"});
  EXPECT_EQ(job.AwaitCommit({"b", "c"}).epoch, before.epoch) << "a spare ends no epoch";
  EXPECT_THAT(job.events("a", Kind::kBegan), IsEmpty());
  job.Kill("b");
  job.Finish({"a", "c"});
}

TEST_P(Membership, WithGlobalBatchesEachStepCoversTheSameOnesWhoeverIsAlive) {
  Job job(Job::kThreads, With({.global_batches = 5}));
  StartAll(job, {"a", "b", "c"});
  job.Hold({"a", "b", "c"});
  job.Kill("b");
  job.Resume({"a", "c"});
  job.AwaitCommit({"a", "c"});
  job.Start({"d", "e"});
  job.Finish({"a", "c", "d", "e"});

  std::map<int64_t, std::multiset<int64_t>> steps;
  for (const Event& commit : job.events(Kind::kCommitted)) {
    steps[commit.step].insert(commit.batches.begin(), commit.batches.end());
  }
  for (const auto& [step, batches] : steps) {
    const int64_t first = 5 * step;
    EXPECT_THAT(batches, ::testing::ElementsAre(first, first + 1, first + 2, first + 3, first + 4));
  }
}

TEST_P(Membership, AReplicaThatVetoesEveryStepIsHeldBackAndLaterRejoins) {
  Job job(Job::kThreads, With({}));
  StartAll(job, {"a", "b", "c"});
  job.Hold({"a", "b", "c"});
  for (int veto = 0; veto < 3; ++veto) {
    job.Give("c", {Point::kStarted, Action::kVeto});
    job.Give("c", {Point::kBeforeStart, Action::kNothing});
  }
  job.Resume({"a", "b", "c"});
  EXPECT_EQ(lighthouse_.AwaitEvent(LighthouseKind::kHeldBack).replica, "c");
  job.Finish({"a", "b", "c"});
  // In a retry, the veto can break a connection that is being made, and news of that may come
  // first.
  const auto names_c = ::testing::AnyOf(HasSubstr("the script says no"), HasSubstr("c/0"));
  EXPECT_THAT(job.events("a", Kind::kAborted),
              AllOf(SizeIs(3), Each(Field(&Event::text, names_c))));
  EXPECT_THAT(job.events("c", Kind::kAborted),
              Each(Field(&Event::text, HasSubstr("the script says no"))));
  EXPECT_THAT(
      job.events("a", Kind::kCommitted),
      ::testing::Contains(AllOf(Field(&Event::participants, 2),
                                Field(&Event::step, job.AwaitEvent("a", Kind::kAborted).step))));
}

TEST(Jobs, ShareALighthouseWithoutDisturbingEachOther) {
  LocalLighthouse lighthouse;
  Job calm(Job::kThreads, Patient(lighthouse.address(), {.job = "calm", .min_replicas = 2}));
  Job rough(Job::kThreads, Patient(lighthouse.address(), {.job = "rough"}));
  const Event before = StartAll(calm, {"a", "b"});
  StartAll(rough, {"a", "b"});
  rough.Kill("a");
  rough.Finish({"b"});
  EXPECT_EQ(calm.AwaitCommit({"a", "b"}).epoch, before.epoch);
  calm.Finish({"a", "b"});
}

}  // namespace
}  // namespace lightship::test
