// `lightship run --address` with real trainers and lighthouses.

#include <gmock/gmock.h>

#include <csignal>
#include <memory>

#include "absl/strings/str_cat.h"
#include "tests/chaos/network.h"
#include "tests/launcher/launch.h"
#include "tests/support/lighthouses.h"
#include "tests/support/namespaces.h"
#include "tests/support/programs.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;
using Role = LocalLighthouse::Role;

constexpr const char* kEndless = "1000000000";

std::string Operate(std::vector<std::string> words) {
  words.insert(words.begin(), LIGHTSHIP_BINARY);
  return RunProgram({.command = std::move(words)});
}

class Agents : public testing::Test {
 protected:
  ChildProcess::Spec Pod(int index, const std::string& flags,
                         const std::vector<std::string>& command, Environment environment = {}) {
    environment["JOB_COMPLETION_INDEX"] = absl::StrCat(index);
    environment["LIGHTSHIP_RUN_ID"] = "run";
    return Launch(absl::StrCat("--address ", lighthouse_.address(), flags), command, environment);
  }

  LocalLighthouse lighthouse_;
};

TEST_F(Agents, ExitWith0OnlyOnceTrainingHasFinished) {
  const Environment two = {{"LIGHTSHIP_MIN_REPLICAS", "2"}};
  ChildProcess first(Pod(0, "", {TINY_TRAINER, "20"}, two));
  ChildProcess second(Pod(1, "", {TINY_TRAINER, "20"}, two));
  EXPECT_EQ(first.Wait(), 0);
  EXPECT_EQ(second.Wait(), 0);
  EXPECT_THAT(second.output(), HasSubstr("[1] the total is right at step 20"));
  EXPECT_THAT(second.output(), Not(HasSubstr("is unknown")));
}

TEST_F(Agents, PassOnADrainThatTheTrainerIgnores) {
  ChildProcess drained(Pod(0, "", {TINY_TRAINER, kEndless, "ignore-outcome"}));
  // This shell, like torchrun, turns the trainer's 75 into 1.
  ChildProcess wrapped(Pod(1, "", {"sh", "-c", R"("$0" "$1" || exit 1)", TINY_TRAINER, kEndless}));
  ChildProcess signalled(Pod(2, "", {TINY_TRAINER, kEndless, "ignore-outcome"}));
  for (const char* name : {"0", "1", "2"}) lighthouse_.AwaitRole(name, Role::kContributing);
  for (const char* name : {"0", "1"}) {
    Operate({"drain", "--address", lighthouse_.address(), "--job", "default", "--replica", name});
  }
  EXPECT_EQ(drained.Wait(), 75);
  EXPECT_THAT(drained.output(), HasSubstr("never looked at `outcome`"));
  EXPECT_EQ(wrapped.Wait(), 75);
  EXPECT_THAT(wrapped.output(), Not(ContainsRegex("never looked|restarting")));
  signalled.Signal(SIGTERM);
  EXPECT_EQ(signalled.Wait(), 75);
  EXPECT_THAT(signalled.output(), HasSubstr("was drained at step"));
}

TEST_F(Agents, ASecondSigtermDoesNotCutASaveShort) {
  const TempDir folder;
  ChildProcess agent(Pod(0, "",
                         {"sh", "-c", R"(
      trap 'trap "" TERM; echo saving; until [ -e "$0" ]; do sleep 0.05; done; echo saved; exit' TERM
      echo ready; while :; do sleep 0.05; done)",
                          folder / "go"}));
  agent.AwaitLine("[0] ready");
  agent.Signal(SIGTERM);
  agent.AwaitLine("[0] saving");
  agent.Signal(SIGTERM);
  Await("the agent to take the signal", [&] {
    return testing::Value(ReadFile(absl::StrCat("/proc/", agent.pid(), "/status")),
                          HasSubstr("ShdPnd:\t0000000000000000"));
  });
  WriteFile(folder / "go", "");
  EXPECT_EQ(agent.Wait(), 75);
  EXPECT_THAT(agent.output(), HasSubstr("[0] saved"));
}

TEST_F(Agents, RestartInPlaceForAsLongAsThereIsProgress) {
  ChildProcess steady(Pod(0, "", {TINY_TRAINER, kEndless}));
  lighthouse_.AwaitRole("0", Role::kContributing);
  ChildProcess shaky(Pod(1, " --max-restarts 1", {TINY_TRAINER, kEndless, "crash-soon"}));
  ChildProcess hopeless(Pod(2, " --max-restarts 1", {"false"}));
  EXPECT_EQ(hopeless.Wait(), 1);
  EXPECT_THAT(hopeless.output(), HasSubstr("2 exited with status 1, after 1 restart with no new"));
  Await("three restarts",
        [&] { return testing::Value(shaky.output(), ContainsRegex("(restarting it.*){3}")); });
}

TEST_F(Agents, EndAHungTrainerOnceTheOthersHaveFinished) {
  ChildProcess hung(Pod(0, " --stop-grace 100ms", {"sleep", "infinity"}));
  EXPECT_EQ(ChildProcess(Pod(1, "", {TINY_TRAINER, "20"})).Wait(), 0);
  EXPECT_EQ(hung.Wait(), 0);
  EXPECT_THAT(hung.output(), HasSubstr("the job has finished, and it has done no step"));
}

TEST_F(Agents, KillAWorkerInASessionOfItsOwnBeforeARestart) {
  const TempDir folder;
  // The worker holds a lock in place of a GPU, and the second start needs that.
  ChildProcess agent(Pod(0, "",
                         {"sh", "-c", R"(
      cd "$0"
      if [ -e held ]; then exec flock gpu true; fi
      setsid flock gpu sh -c 'touch held; exec sleep infinity' &
      until [ -e held ]; do sleep 0.05; done; exit 1)",
                          folder.path()}));
  EXPECT_EQ(agent.Wait(), 0);
}

TEST(AgentsOnHosts, RanksThatAWrapperHasGivenOnePortEachGetTheirOwn) {
  if (!EnterNamespaces()) return;
  const LocalLighthouse lighthouse;
  ChildProcess agent(Launch("--max-restarts 0 --address " + lighthouse.address(),
                            {"sh", "-c", R"(
      export WORLD_SIZE=2 LOCAL_WORLD_SIZE=2
      RANK=1 "$0" 5 & RANK=0 "$0" 5 && wait $!)",
                             TINY_TRAINER},
                            {{"LIGHTSHIP_DATA_PORT", "7000"}}));
  EXPECT_EQ(agent.Wait(), 0);
}

TEST_F(Agents, OnACordonedNodeStartNoRankOfAReplicaThatSpansNodes) {
  Operate({"cordon", "--address", lighthouse_.address(), "--node", "gpu-17"});
  const auto pod = [&](int index, const char* node) {
    return Pod(index, " --nodes-per-replica 2", {TINY_TRAINER, "5"}, {{"LIGHTSHIP_NODE", node}});
  };
  ChildProcess first(pod(0, "gpu-16"));
  ChildProcess second(pod(1, "gpu-17"));
  second.AwaitLine("this node is cordoned");
  Operate({"uncordon", "--address", lighthouse_.address(), "--node", "gpu-17"});
  EXPECT_EQ(first.Wait(), 0);
  EXPECT_EQ(second.Wait(), 0);
}

TEST_F(Agents, DoNotTakeTheirNameBackFromASuccessor) {
  ChildProcess old(Pod(0, "", {TINY_TRAINER, kEndless}));
  lighthouse_.AwaitRole("0", Role::kContributing);
  ChildProcess successor(Pod(0, "", {TINY_TRAINER, kEndless}));
  EXPECT_EQ(old.Wait(), 1);
  EXPECT_THAT(old.output(), HasSubstr("since a newer process has its name"));
  EXPECT_THAT(old.output(), Not(HasSubstr("restarting")));
}

TEST_F(Agents, ANodeThatComesAfterTheEndDoesNotWaitForTheOther) {
  const TempDir store;
  LighthouseProcess lighthouse("file:" + store / "records");
  lighthouse.Start();
  const auto pod = [&](const char* index) {
    return Launch("--nodes-per-replica 2 --address " + lighthouse.address(), {TINY_TRAINER, "20"},
                  {{"JOB_COMPLETION_INDEX", index}, {"LIGHTSHIP_RUN_ID", "run"}});
  };
  ChildProcess first(pod("0"));
  ChildProcess second(pod("1"));
  EXPECT_EQ(first.Wait(), 0);
  EXPECT_EQ(second.Wait(), 0);
  EXPECT_THAT(second.output(), HasSubstr("[0/1] the total is right at step 20"));
  // This lighthouse has only the store to go by.
  lighthouse.Kill();
  lighthouse.Start();
  ChildProcess late(pod("1"));
  EXPECT_EQ(late.Wait(), 0);
  EXPECT_THAT(late.output(), HasSubstr("the job has finished without it"));
}

TEST_F(Agents, NeedTheJobsTokenToMeet) {
  const TempDir folder;
  WriteFile(folder / "key", std::string(64, 'k'));
  WriteFile(folder / "token",
            Operate({"token", "--job", "mine", "--token-key-file", folder / "key"}));
  const LocalLighthouse guarded({.token_key_file = folder / "key"});
  const auto node = [&](const char* job) {
    return Launch("--nodes-per-replica 2 --address " + guarded.address(), {TINY_TRAINER, "5"},
                  {{"LIGHTSHIP_JOB", job}, {"LIGHTSHIP_TOKEN_FILE", folder / "token"}});
  };
  ChildProcess refused(node("theirs"));
  EXPECT_EQ(refused.Wait(), 1);
  EXPECT_THAT(refused.output(), HasSubstr("the token is for job \"mine\""));
  ChildProcess first(node("mine"));
  ChildProcess second(node("mine"));
  EXPECT_EQ(first.Wait(), 0);
  EXPECT_EQ(second.Wait(), 0);
}

// The replica "wide" has two ranks on each of two hosts, and "solid" all four on a third.
TEST(AgentsOnHosts, AReplicaThatSpansTwoOutlivesTheLossOfAnAgentAndOfTheLeader) {
  if (!EnterNamespaces() || !NeedPrograms({"ip", "nsenter"})) return;
  const Network network({"lh1", "lh2", "left", "right", "third"});
  const TempDir store;
  const auto lighthouse_on = [&](const std::string& host) {
    std::vector<std::string> command = LighthouseCommand(network.ip(host), "file:" + store / "s");
    command.emplace_back("--insecure");
    return ChildProcess::Spec{.command = network.On(host, command), .label = host};
  };
  ChildProcess leader(lighthouse_on("lh1"));
  leader.AwaitLine("leading");
  ChildProcess standby(lighthouse_on("lh2"));
  standby.AwaitLine("standing by");

  const auto agent_on = [&](const std::string& host, const char* replica, const char* nodes) {
    ChildProcess::Spec spec = Launch(
        absl::StrCat("--address ", network.ip("lh1"), ",", network.ip("lh2"),
                     " --ranks-per-replica 4 --nodes-per-replica ", nodes),
        {"sh", "-c",
         R"(echo "at $MASTER_ADDR by $GLOO_SOCKET_IFNAME, port $LIGHTSHIP_DATA_PORT"; exec "$0" "$1")",
         TINY_TRAINER, kEndless},
        {{"LIGHTSHIP_REPLICA", replica},
         {"JOB_COMPLETION_INDEX", host == "right" ? "1" : "0"},
         {"LIGHTSHIP_DATA_PORT", "7000"},
         {"LIGHTSHIP_HEARTBEAT_TIMEOUT", "10s"},
         {"LIGHTSHIP_RUN_ID", "run"}});
    spec.command = network.On(host, spec.command);
    spec.label = host;
    return std::make_unique<ChildProcess>(spec);
  };
  const auto await_heals = [&](const ChildProcess& lighthouse, int count) {
    const std::string pattern = absl::StrCat("(wide was healed.*){", count, "}");
    Await(pattern, [&] { return testing::Value(lighthouse.output(), ContainsRegex(pattern)); });
  };
  const auto third = agent_on("third", "solid", "1");
  leader.AwaitLine("solid");
  const auto left = agent_on("left", "wide", "2");
  auto right = agent_on("right", "wide", "2");
  await_heals(leader, 1);
  right->AwaitLine(absl::StrCat("[wide/3] at ", network.ip("left"), " by eth0, port 7001"));

  right->Signal(SIGKILL);
  right->Wait();
  right = agent_on("right", "wide", "2");
  await_heals(leader, 2);

  // The agent that is asked to stop leaves, and the other stays for its successor.
  leader.Signal(SIGKILL);
  standby.AwaitLine("leading");
  right->Signal(SIGTERM);
  EXPECT_EQ(right->Wait(), 75);
  right = agent_on("right", "wide", "2");
  await_heals(standby, 1);

  third->Signal(SIGTERM);
  EXPECT_EQ(third->Wait(), 75);
  left->Signal(SIGTERM);
  right->Signal(SIGTERM);
  EXPECT_EQ(left->Wait(), 75);
  EXPECT_EQ(right->Wait(), 75);
  EXPECT_THAT(right->output(), HasSubstr("[wide/3] the total is right"));
  EXPECT_THAT(third->output(), HasSubstr("[solid/0] the total is right"));
  EXPECT_THAT(third->output(), Not(HasSubstr("restarting")));
  EXPECT_THAT(left->output() + right->output() + leader.output() + standby.output(),
              Not(ContainsRegex("total is wrong|ROLLBACK")));
}

}  // namespace
}  // namespace lightship::test
