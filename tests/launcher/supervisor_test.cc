#include "server/launcher/supervisor.h"

#include <csignal>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/launcher/environment.h"
#include "server/launcher/kill_schedule.h"
#include "tests/support/status_matchers.h"

namespace lightship::launcher {
namespace {

using namespace std::chrono_literals;
using absl::StatusCode;
using test::Fails;
using testing::ElementsAre;
using testing::IsSupersetOf;
using testing::Pair;
using Kind = protocol::Event::Kind;
using Role = protocol::ReplicaStatus::Role;

constexpr Exit kCrash = {.code = 1};
constexpr Exit kKilled = {.signal = SIGKILL};

// A supervisor whose replicas have just been started.
struct Story {
  explicit Story(const RunOptions& options) : supervisor(options) { Advance(0s); }

  // What it has ordered since the last call, such as "terminate a, start b".
  std::string Actions() {
    static constexpr std::array kVerbs = {"start ", "terminate ", "kill "};
    return absl::StrJoin(supervisor.TakeOrders().actions, ", ", [](std::string* out, Action a) {
      absl::StrAppend(out, kVerbs[static_cast<size_t>(a.kind)], ReplicaName(a.replica));
    });
  }

  std::string Advance(Duration by) {
    now += by;
    supervisor.Tick(job, now);
    return Actions();
  }

  // Ends a replica of one rank.
  void End(int replica, Exit exit) {
    supervisor.OnExit(replica, 0, exit, now);
    Actions();
    supervisor.OnGone(replica, now);
  }

  // Returns how long the restart took.
  Duration EndAndRestart(int replica, Exit exit) {
    End(replica, exit);
    const Time ended = now;
    while (supervisor.phase(replica) == Supervisor::Phase::kBackingOff) Advance(10ms);
    return now - ended;
  }

  void Train(const std::vector<std::string>& contributors, uint64_t step) {
    job = {.epoch = job.epoch + 1, .step = step};
    for (const std::string& name : contributors)
      job.replicas.push_back({name, Role::kContributing});
    Advance(0s);
  }

  Supervisor supervisor;
  protocol::JobStatus job;
  Time now;
};

TEST(Supervisor, StartsAllAndSucceedsOnceAllHaveExitedWithZero) {
  Supervisor fresh({.replicas = 2});
  fresh.Tick({}, Time());
  EXPECT_EQ(fresh.TakeOrders().actions.size(), 2);

  Story story({.replicas = 2});
  story.End(0, {});
  EXPECT_EQ(story.Advance(1h), "");
  EXPECT_FALSE(story.supervisor.done());
  story.End(1, {});
  EXPECT_TRUE(story.supervisor.done());
  EXPECT_OK(story.supervisor.result());
}

TEST(Supervisor, OneRankTakesItsWholeReplicaDownAndIsNamed) {
  Story story({.replicas = 2, .ranks_per_replica = 2});
  story.supervisor.OnExit(1, 1, {.signal = SIGSEGV}, story.now);
  EXPECT_EQ(story.Actions(), "terminate b");
  EXPECT_EQ(story.Advance(kFailureGrace), "kill b");
  story.supervisor.OnExit(1, 0, kKilled, story.now);
  EXPECT_EQ(story.Advance(1s), "") << "nothing starts while the old processes are there";
  story.supervisor.OnGone(1, story.now);
  EXPECT_THAT(story.supervisor.TakeOrders().notes,
              ElementsAre("b/1 was ended by SIGSEGV; restarting it in 100 ms"));
  EXPECT_EQ(story.Advance(kFirstBackOff), "start b");
  EXPECT_EQ(story.supervisor.restarts(), 1);
}

TEST(Supervisor, WaitsForTheSlowerRanksOfAReplicaThatSucceeds) {
  Story story({.ranks_per_replica = 2});
  story.supervisor.OnExit(0, 1, {}, story.now);
  EXPECT_EQ(story.Advance(1h), "");
}

TEST(Supervisor, GivesADrainedReplicaTimeAndThenRestartsIt) {
  Story story({.ranks_per_replica = 2, .stop_grace = 7s});
  story.supervisor.OnExit(0, 1, {.code = kDrainedCode}, story.now);
  EXPECT_EQ(story.Advance(6s), "");
  EXPECT_EQ(story.Advance(1s), "terminate a");
  story.End(0, {.signal = SIGTERM});
  EXPECT_THAT(story.supervisor.TakeOrders().notes,
              ElementsAre("a/1 left after a drain; restarting it in 100 ms"));
}

TEST(Supervisor, BackOffDoublesUpToALimitAndStartsOverAfterALongLife) {
  Story story({.replicas = 2});
  std::vector<Duration> waits;
  for (int i = 1; i <= 9; ++i) {
    story.Train({"b"}, i);
    waits.push_back(story.EndAndRestart(0, kCrash));
  }
  EXPECT_THAT(waits, ElementsAre(100ms, 200ms, 400ms, 800ms, 1600ms, 3200ms, 6400ms, 10s, 10s));
  story.Advance(kLongestBackOff);
  EXPECT_EQ(story.EndAndRestart(0, kCrash), kFirstBackOff);
}

TEST(Supervisor, ACrashLoopFailsTheRunAndStopsTheRest) {
  Story story({.replicas = 2});
  for (int i = 1; i < kCrashLoopFailures; ++i) story.EndAndRestart(0, kCrash);
  EXPECT_FALSE(story.supervisor.stopping());
  story.End(0, kCrash);
  EXPECT_EQ(story.Actions(), "terminate b");
  story.End(1, {.code = kDrainedCode});
  EXPECT_TRUE(story.supervisor.done());
  EXPECT_THAT(story.supervisor.result(), Fails(StatusCode::kAborted, "a exited with status 1"));
}

TEST(Supervisor, CrashingAtTheSameStepAfterEveryRollbackIsACrashLoop) {
  Story story({});
  for (int i = 0; i < kCrashLoopFailures; ++i) {
    story.Train({"a"}, 1);
    story.Train({"a"}, 100);
    story.EndAndRestart(0, kCrash);
  }
  EXPECT_THAT(story.supervisor.result(), Fails(StatusCode::kAborted, "crash loop"));
}

TEST(Supervisor, ACrashLoopIsBorneDuringAPeersLongStepButNotIfThePeerWaits) {
  Story story({.replicas = 2});
  story.Train({"b"}, 1);
  for (int i = 0; i < 2 * kCrashLoopFailures; ++i) story.EndAndRestart(0, kCrash);
  EXPECT_FALSE(story.supervisor.stopping());
  story.job.waiting_for = "one more replica";
  story.Advance(0s);
  story.End(0, kCrash);
  EXPECT_TRUE(story.supervisor.stopping());
}

TEST(Supervisor, MaxRestartsCountsFailuresButNotKills) {
  Story story({.max_restarts = 1});
  for (int i = 0; i < 2 * kCrashLoopFailures; ++i) {
    story.supervisor.Kill(0, story.now);
    EXPECT_EQ(story.Actions(), "kill a");
    EXPECT_EQ(story.EndAndRestart(0, kKilled), kFirstBackOff);
  }
  story.EndAndRestart(0, kCrash);
  EXPECT_FALSE(story.supervisor.done());
  story.End(0, kCrash);
  EXPECT_THAT(story.supervisor.result(), Fails(StatusCode::kAborted, "--max-restarts 1"));
}

TEST(Supervisor, AFailedJobFailsTheRun) {
  Story story({});
  story.supervisor.OnEvent({.kind = Kind::kFailed, .text = "ten vetoes"}, story.now);
  story.End(0, {});
  EXPECT_THAT(story.supervisor.result(), Fails(StatusCode::kAborted, "ten vetoes"));
}

TEST(Supervisor, NothingIsRestartedOnceTheJobHasFinished) {
  Story story({.replicas = 3});
  story.End(0, kCrash);
  story.supervisor.OnEvent({.kind = Kind::kFinished}, story.now);
  story.End(1, kKilled);
  story.End(2, {});
  EXPECT_EQ(story.Advance(1h), "");
  EXPECT_TRUE(story.supervisor.done());
  EXPECT_OK(story.supervisor.result());
}

TEST(Supervisor, AFaultAfterTheLastStepFailsTheRunButLetsTheOthersEnd) {
  Story story({.replicas = 2});
  story.supervisor.OnEvent({.kind = Kind::kFinished}, story.now);
  story.End(0, kCrash);
  EXPECT_EQ(story.Advance(1h), "");
  story.End(1, {});
  EXPECT_THAT(story.supervisor.result(), Fails(StatusCode::kAborted, "after the last step"));
}

TEST(Supervisor, AFinishedJobIsNoSuccessIfEveryReplicaWasKilled) {
  Story story({});
  story.supervisor.OnEvent({.kind = Kind::kFinished}, story.now);
  story.End(0, kKilled);
  EXPECT_THAT(story.supervisor.result(), Fails(StatusCode::kAborted, "no replica lived"));
}

TEST(Supervisor, StopEscalatesAndFinallyGivesUp) {
  Story story({.replicas = 3, .stop_grace = 3s});
  story.End(2, kCrash);
  story.supervisor.Stop(absl::CancelledError("first"), story.now);
  story.supervisor.Stop(absl::CancelledError("second"), story.now);
  EXPECT_EQ(story.Actions(), "terminate a, terminate b");
  story.End(0, {.code = kDrainedCode});
  EXPECT_EQ(story.Advance(2s), "");
  EXPECT_EQ(story.Advance(1s), "kill b");
  EXPECT_FALSE(story.supervisor.done());
  story.Advance(kKillPatience);
  EXPECT_TRUE(story.supervisor.done());
  EXPECT_THAT(story.supervisor.result(), Fails(StatusCode::kCancelled, "first"));
}

TEST(Supervisor, ARestartedReplicaIsNoHolderOnTheWordOfAnOldEpoch) {
  Story story({.replicas = 3});
  story.Train({"a", "b"}, 5);
  EXPECT_THAT(story.supervisor.Holders(), ElementsAre(0, 1));
  story.EndAndRestart(0, kKilled);
  EXPECT_THAT(story.supervisor.Holders(), ElementsAre(1));
  story.Train({"a", "b"}, 6);
  EXPECT_THAT(story.supervisor.Holders(), ElementsAre(0, 1));
}

TEST(KillSchedule, WaitsForTheFirstCommitThePeriodASecondHolderAndProgress) {
  KillSchedule kills({.kill_every = 5s, .kill_until_step = 10});
  const Time start;
  EXPECT_FALSE(kills.Pick({0, 1}, 0, start));
  EXPECT_FALSE(kills.Pick({0, 1}, 1, start + 60s));
  EXPECT_FALSE(kills.Pick({0, 1}, 2, start + 64s));
  EXPECT_FALSE(kills.Pick({1}, 3, start + 66s));
  EXPECT_TRUE(kills.Pick({0, 1}, 3, start + 67s));
  EXPECT_FALSE(kills.Pick({0, 1}, 3, start + 80s));
  EXPECT_TRUE(kills.Pick({0, 1}, 9, start + 80s));
  EXPECT_FALSE(kills.Pick({0, 1}, 10, start + 99s));
}

TEST(KillSchedule, TheSeedDecidesTheVictims) {
  const auto victims = [](uint64_t seed) {
    KillSchedule kills({.kill_every = 1s, .seed = seed});
    std::vector<int> chosen;
    for (int i = 1; i < 50; ++i) {
      if (const auto victim = kills.Pick({0, 2, 5}, i, Time() + i * 1s)) chosen.push_back(*victim);
    }
    return chosen;
  };
  const std::vector<int> first = victims(1);
  EXPECT_EQ(first, victims(1));
  EXPECT_NE(first, victims(2));
  EXPECT_THAT(std::set(first.begin(), first.end()), ElementsAre(0, 2, 5));
}

TEST(RunOptions, NamesReplicasWithLetters) {
  EXPECT_EQ(absl::StrJoin({0, 25, 26, 51, 52}, " ",
                          [](std::string* out, int i) { *out += ReplicaName(i); }),
            "a z aa az ba");
}

TEST(RankEnvironment, OverridesThePlacementAndKeepsTheUsersChoices) {
  const Environment user = {{"RANK", "9"},
                            {"LIGHTSHIP_ADDRESS", "elsewhere:1"},
                            {"LIGHTSHIP_RESTART_GRACE", "1min"},
                            {"LIGHTSHIP_JOB", " "},
                            {"HOME", "/home"}};
  EXPECT_THAT(RankEnvironment(user, {.lighthouse = "here:2", .rank = 1}),
              IsSupersetOf({Pair("RANK", "1"), Pair("LIGHTSHIP_ADDRESS", "here:2"),
                            Pair("LIGHTSHIP_RESTART_GRACE", "1min"),
                            Pair("LIGHTSHIP_JOB", "default"), Pair("HOME", "/home")}));
}

}  // namespace
}  // namespace lightship::launcher
