// `lightship run` with real trainers.

#include <gmock/gmock.h>

#include <csignal>

#include "tests/launcher/launch.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kForever = "1000000000";

void AwaitOutput(const ChildProcess& launcher, const std::string& pattern) {
  Await(pattern, [&] { return testing::Value(launcher.output(), ContainsRegex(pattern)); });
}

TEST(RunTraining, ReplicasOfSeveralRanksFinish) {
  ChildProcess launcher(Launch("--replicas 2 --ranks-per-replica 2", {TINY_TRAINER, "20"},
                               {{"LIGHTSHIP_MIN_REPLICAS", "2"}}));
  ASSERT_EQ(launcher.Wait(), 0);
  for (const std::string rank : {"[a/0]", "[a/1]", "[b/0]", "[b/1]"}) {
    EXPECT_THAT(launcher.output(), HasSubstr(rank + " the total is right at step 20"));
  }
  EXPECT_THAT(launcher.output(), ContainsRegex("finished: +20 steps"));
}

TEST(RunTraining, KillsAsFastAsItCanYetNeverTheLastHolder) {
  ChildProcess launcher(
      Launch("--replicas 3 --kill-every 1ms --stop-grace 30s --seed 1", {TINY_TRAINER, kForever}));
  AwaitOutput(launcher, "loss 0.2500, [1-9][0-9]+ kills");
  launcher.Signal(SIGTERM);
  EXPECT_EQ(launcher.Wait(), 128 + SIGTERM);
  const std::string output = launcher.output();
  EXPECT_THAT(output, HasSubstr("the total is right"));
  EXPECT_THAT(output, Not(ContainsRegex("total is wrong|ROLLBACK")));
  EXPECT_THAT(output, ContainsRegex("time lost per kill: +median"));
  EXPECT_THAT(output, ContainsRegex("time lost per rejoin: +median"));
}

TEST(RunTraining, SaysThatItWillNotKillAnOnlyReplica) {
  ChildProcess launcher(Launch("--replicas 1 --kill-every 1ms", {TINY_TRAINER, "100"}));
  ASSERT_EQ(launcher.Wait(), 0);
  EXPECT_THAT(launcher.output(), HasSubstr("will kill nothing"));
  EXPECT_THAT(launcher.output(), ContainsRegex("kills: +0"));
}

TEST(RunTraining, RestartsAReplicaThatSomebodyElseDrained) {
  ChildProcess launcher(Launch(
      "--replicas 2",
      {"sh", "-c", R"(echo pid $$; exec "$0" "$1" ignore-outcome)", TINY_TRAINER, kForever}));
  const std::string line = launcher.AwaitLine("[b] pid ");
  launcher.AwaitLine("training: a and b");
  kill(std::stoi(line.substr(line.rfind(' '))), SIGTERM);
  AwaitOutput(launcher, "b left after a drain; restarting.*b was healed");
}

TEST(RunTraining, AFailedJobFailsTheRun) {
  ChildProcess launcher(
      Launch("--replicas 1", {TINY_TRAINER, "10", "veto"}, {{"LIGHTSHIP_RETRY_TIMEOUT", "1s"}}));
  EXPECT_EQ(launcher.Wait(), 1);
  EXPECT_THAT(launcher.output(), ContainsRegex("lightship run: the job has failed.*told to veto"));
}

TEST(RunTraining, ACrashAtTheSameStepEveryTimeFailsTheRun) {
  ChildProcess launcher(Launch("--replicas 1", {TINY_TRAINER, "10", "crash"},
                               {{"LIGHTSHIP_RESTART_GRACE", "100ms"}}));
  EXPECT_EQ(launcher.Wait(), 1);
  EXPECT_THAT(launcher.output(), ContainsRegex("lightship run: crash loop.*status 9"));
  // The warning that KillsAsFastAsItCanYetNeverTheLastHolder must not see.
  EXPECT_THAT(launcher.output(), HasSubstr("ROLLBACK"));
}

TEST(RunTraining, AFaultAfterTheLastStepIsNotHiddenByARestart) {
  ChildProcess launcher(Launch("--replicas 1", {TINY_TRAINER, "5", "fail-late"}));
  EXPECT_EQ(launcher.Wait(), 1);
  EXPECT_THAT(launcher.output(), HasSubstr("lightship run: a exited with status 3 after the last"));
}

#ifdef FASHION_MNIST

std::string Result(const ChildProcess& launcher) {
  const std::string line = launcher.AwaitLine("[a] test accuracy");
  return line.substr(line.find(' ') + 1);
}

TEST(FashionMnist, LearnsAndResumesFromItsCheckpoint) {
  const TempDir folder;
  const auto train = [&](const char* replicas, const char* steps) {
    return Launch(std::string("--max-restarts 0 --replicas ") + replicas,
                  {FASHION_MNIST, "--steps", steps, "--checkpoint", folder / "checkpoint"},
                  {{"LIGHTSHIP_MIN_REPLICAS", replicas}});
  };
  ChildProcess first(train("2", "100"));
  ASSERT_EQ(first.Wait(), 0);
  EXPECT_THAT(Result(first), ContainsRegex("accuracy (7[5-9]|8[0-9]).*recomputed 0$"));
  EXPECT_THAT(first.output(), HasSubstr("[b] " + Result(first)));

  // Fresh weights are random, so only the checkpoint can give the same hash.
  ChildProcess second(train("1", "100"));
  ASSERT_EQ(second.Wait(), 0);
  EXPECT_EQ(Result(second), Result(first));

  std::string damaged = ReadFile(folder / "checkpoint");
  damaged[damaged.size() / 2] ^= 1;
  WriteFile(folder / "checkpoint", damaged);
  ChildProcess third(train("1", "101"));
  EXPECT_EQ(third.Wait(), 1);
  EXPECT_THAT(third.output(), HasSubstr("checkpoint: incorrect data check"));
  EXPECT_TRUE(ReadFile(folder / "checkpoint") == damaged);
}

#endif

}  // namespace
}  // namespace lightship::test
