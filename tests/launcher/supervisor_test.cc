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
struct Scenario {
  explicit Scenario(const RunOptions& options) : supervisor(options) { Advance(0s); }

  // The supervisor's actions since the last call, such as "terminate a, start b".
  std::string Actions() {
    static constexpr std::array kVerbs = {"start ", "terminate ", "kill "};
    return absl::StrJoin(supervisor.TakeDecisions().actions, ", ", [](std::string* out, Action a) {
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
  EXPECT_EQ(fresh.TakeDecisions().actions.size(), 2);

  Scenario scenario({.replicas = 2});
  scenario.End(0, {});
  EXPECT_EQ(scenario.Advance(1h), "");
  EXPECT_FALSE(scenario.supervisor.done());
  scenario.End(1, {});
  EXPECT_TRUE(scenario.supervisor.done());
  EXPECT_OK(scenario.supervisor.result());
}

TEST(Supervisor, OneRankTakesItsWholeReplicaDownAndIsNamed) {
  Scenario scenario({.replicas = 2, .ranks_per_replica = 2});
  scenario.supervisor.OnExit(1, 1, {.signal = SIGSEGV}, scenario.now);
  EXPECT_EQ(scenario.Actions(), "terminate b");
  EXPECT_EQ(scenario.Advance(kFailureGrace), "kill b");
  scenario.supervisor.OnExit(1, 0, kKilled, scenario.now);
  EXPECT_EQ(scenario.Advance(1s), "") << "nothing starts while the old processes are there";
  scenario.supervisor.OnGone(1, scenario.now);
  EXPECT_THAT(scenario.supervisor.TakeDecisions().notes,
              ElementsAre("b/1 was ended by SIGSEGV; restarting it in 100 ms"));
  EXPECT_EQ(scenario.Advance(kFirstBackOff), "start b");
  EXPECT_EQ(scenario.supervisor.restarts(), 1);
}

TEST(Supervisor, WaitsForTheSlowerRanksOfAReplicaThatSucceeds) {
  Scenario scenario({.ranks_per_replica = 2});
  scenario.supervisor.OnExit(0, 1, {}, scenario.now);
  EXPECT_EQ(scenario.Advance(1h), "");
}

TEST(Supervisor, GivesADrainedReplicaTimeAndThenRestartsIt) {
  Scenario scenario({.ranks_per_replica = 2, .stop_grace = 7s});
  scenario.supervisor.OnExit(0, 1, {.code = kDrainedCode}, scenario.now);
  EXPECT_EQ(scenario.Advance(6s), "");
  EXPECT_EQ(scenario.Advance(1s), "terminate a");
  scenario.End(0, {.signal = SIGTERM});
  EXPECT_THAT(scenario.supervisor.TakeDecisions().notes,
              ElementsAre("a/1 left after a drain; restarting it in 100 ms"));
}

TEST(Supervisor, BackOffDoublesUpToALimitAndStartsOverAfterALongLife) {
  Scenario scenario({.replicas = 2});
  std::vector<Duration> waits;
  for (int i = 1; i <= 9; ++i) {
    scenario.Train({"b"}, i);
    waits.push_back(scenario.EndAndRestart(0, kCrash));
  }
  EXPECT_THAT(waits, ElementsAre(100ms, 200ms, 400ms, 800ms, 1600ms, 3200ms, 6400ms, 10s, 10s));
  scenario.Advance(kLongestBackOff);
  EXPECT_EQ(scenario.EndAndRestart(0, kCrash), kFirstBackOff);
}

TEST(Supervisor, ACrashLoopFailsTheRunAndStopsTheRest) {
  Scenario scenario({.replicas = 2});
  for (int i = 1; i < kCrashLoopFailures; ++i) scenario.EndAndRestart(0, kCrash);
  EXPECT_FALSE(scenario.supervisor.stopping());
  scenario.End(0, kCrash);
  EXPECT_EQ(scenario.Actions(), "terminate b");
  scenario.End(1, {.code = kDrainedCode});
  EXPECT_TRUE(scenario.supervisor.done());
  EXPECT_THAT(scenario.supervisor.result(), Fails(StatusCode::kAborted, "a exited with status 1"));
}

TEST(Supervisor, CrashingAtTheSameStepAfterEveryRollbackIsACrashLoop) {
  Scenario scenario({});
  for (int i = 0; i < kCrashLoopFailures; ++i) {
    scenario.Train({"a"}, 1);
    scenario.Train({"a"}, 100);
    scenario.EndAndRestart(0, kCrash);
  }
  EXPECT_THAT(scenario.supervisor.result(), Fails(StatusCode::kAborted, "crash loop"));
}

TEST(Supervisor, ACrashLoopIsBorneDuringAPeersLongStepButNotIfThePeerWaits) {
  Scenario scenario({.replicas = 2});
  scenario.Train({"b"}, 1);
  for (int i = 0; i < 2 * kCrashLoopFailures; ++i) scenario.EndAndRestart(0, kCrash);
  EXPECT_FALSE(scenario.supervisor.stopping());
  scenario.job.waiting_for = "one more replica";
  scenario.Advance(0s);
  scenario.End(0, kCrash);
  EXPECT_TRUE(scenario.supervisor.stopping());
}

TEST(Supervisor, MaxRestartsCountsFailuresButNotKills) {
  Scenario scenario({.max_restarts = 1});
  for (int i = 0; i < 2 * kCrashLoopFailures; ++i) {
    scenario.supervisor.Kill(0, scenario.now);
    EXPECT_EQ(scenario.Actions(), "kill a");
    EXPECT_EQ(scenario.EndAndRestart(0, kKilled), kFirstBackOff);
  }
  scenario.EndAndRestart(0, kCrash);
  EXPECT_FALSE(scenario.supervisor.done());
  scenario.End(0, kCrash);
  EXPECT_THAT(scenario.supervisor.result(), Fails(StatusCode::kAborted, "--max-restarts 1"));
}

TEST(Supervisor, AFailedJobFailsTheRun) {
  Scenario scenario({});
  scenario.supervisor.OnEvent({.kind = Kind::kFailed, .text = "ten vetoes"}, scenario.now);
  scenario.End(0, {});
  EXPECT_THAT(scenario.supervisor.result(), Fails(StatusCode::kAborted, "ten vetoes"));
}

TEST(Supervisor, NothingIsRestartedOnceTheJobHasFinished) {
  Scenario scenario({.replicas = 3});
  scenario.End(0, kCrash);
  scenario.supervisor.OnEvent({.kind = Kind::kFinished}, scenario.now);
  scenario.End(1, kKilled);
  scenario.End(2, {});
  EXPECT_EQ(scenario.Advance(1h), "");
  EXPECT_TRUE(scenario.supervisor.done());
  EXPECT_OK(scenario.supervisor.result());
}

TEST(Supervisor, AFaultAfterTheLastStepFailsTheRunButLetsTheOthersEnd) {
  Scenario scenario({.replicas = 2});
  scenario.supervisor.OnEvent({.kind = Kind::kFinished}, scenario.now);
  scenario.End(0, kCrash);
  EXPECT_EQ(scenario.Advance(1h), "");
  scenario.End(1, {});
  EXPECT_THAT(scenario.supervisor.result(), Fails(StatusCode::kAborted, "after the last step"));
}

TEST(Supervisor, AFinishedJobIsNoSuccessIfEveryReplicaWasKilled) {
  Scenario scenario({});
  scenario.supervisor.OnEvent({.kind = Kind::kFinished}, scenario.now);
  scenario.End(0, kKilled);
  EXPECT_THAT(scenario.supervisor.result(), Fails(StatusCode::kAborted, "no replica lived"));
}

TEST(Supervisor, StopEscalatesAndFinallyGivesUp) {
  Scenario scenario({.replicas = 3, .stop_grace = 3s});
  scenario.End(2, kCrash);
  scenario.supervisor.Stop(absl::CancelledError("first"), scenario.now);
  scenario.supervisor.Stop(absl::CancelledError("second"), scenario.now);
  EXPECT_EQ(scenario.Actions(), "terminate a, terminate b");
  scenario.End(0, {.code = kDrainedCode});
  EXPECT_EQ(scenario.Advance(2s), "");
  EXPECT_EQ(scenario.Advance(1s), "kill b");
  EXPECT_FALSE(scenario.supervisor.done());
  scenario.Advance(kKillTimeout);
  EXPECT_TRUE(scenario.supervisor.done());
  EXPECT_THAT(scenario.supervisor.result(), Fails(StatusCode::kCancelled, "first"));
}

TEST(Supervisor, ARestartedReplicaIsNoHolderOnTheWordOfAnOldEpoch) {
  Scenario scenario({.replicas = 3});
  scenario.Train({"a", "b"}, 5);
  EXPECT_THAT(scenario.supervisor.Holders(), ElementsAre(0, 1));
  scenario.EndAndRestart(0, kKilled);
  EXPECT_THAT(scenario.supervisor.Holders(), ElementsAre(1));
  scenario.Train({"a", "b"}, 6);
  EXPECT_THAT(scenario.supervisor.Holders(), ElementsAre(0, 1));
}

TEST(Supervisor, AHotSpareIsAHolderAndARollingReplicaIsNot) {
  Scenario scenario({.replicas = 3});
  scenario.Train({"a", "b", "c"}, 5);
  scenario.job.replicas[1].role = Role::kHotSpare;
  scenario.job.replicas[2] = {.name = "c", .role = Role::kHealing, .rolling = true};
  scenario.Advance(0s);
  EXPECT_THAT(scenario.supervisor.Holders(), ElementsAre(0, 1));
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
