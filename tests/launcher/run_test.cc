// `lightship run` with shell commands for replicas.

#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/launcher/environment.h"
#include "tests/launcher/launch.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

ChildProcess::Spec Shell(const std::string& flags, const std::string& script,
                         const Environment& environment = {}) {
  return Launch(flags, {"sh", "-c", script}, environment);
}

// Runs the launcher from a line of bash, in which it is "$@".
ChildProcess::Spec Within(const std::string& line, ChildProcess::Spec spec) {
  spec.command.insert(spec.command.begin(), {"/bin/bash", "-c", line, "bash"});
  return spec;
}

// What follows `marker` in each line that has it.
std::vector<std::string> After(const std::string& marker, const std::string& text) {
  std::vector<std::string> found;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const size_t at = line.find(marker);
    if (at != absl::string_view::npos) found.emplace_back(line.substr(at + marker.size()));
  }
  return found;
}

std::vector<std::string> AwaitPids(const ChildProcess& launcher, size_t count) {
  Await("the process ids", [&] { return After("] pid ", launcher.output()).size() >= count; });
  return After("] pid ", launcher.output());
}

// A zombie counts as ended, since whoever adopts it may be slow to reap.
bool Runs(const std::string& pid) {
  std::string stat;
  std::getline(std::ifstream("/proc/" + pid + "/stat"), stat);
  return !stat.empty() && !absl::StrContains(stat, ") Z ");
}

bool AnyRuns(const std::vector<std::string>& pids) { return std::ranges::any_of(pids, Runs); }

TEST(Run, TellsEachRankWhereItBelongs) {
  ChildProcess launcher(Shell("--replicas 2 --ranks-per-replica 2", R"(
      echo $LIGHTSHIP_REPLICA $LIGHTSHIP_RANK of $LIGHTSHIP_RANKS_PER_REPLICA, \
           $RANK of $WORLD_SIZE, $LOCAL_RANK of $LOCAL_WORLD_SIZE, $MASTER_ADDR $MINE
      echo job $LIGHTSHIP_JOB $LIGHTSHIP_RUN_ID $LIGHTSHIP_ADDRESS $LIGHTSHIP_RESTART_GRACE >&2)",
                              {{"RANK", "7"}, {"MINE", "x=y"}}));
  ASSERT_EQ(launcher.Wait(), 0);
  EXPECT_THAT(launcher.output(), HasSubstr("[a/0] a 0 of 2, 0 of 2, 0 of 2, 127.0.0.1 x=y\n"));
  EXPECT_THAT(launcher.output(), HasSubstr("[b/1] b 1 of 2, 1 of 2, 1 of 2, 127.0.0.1 x=y\n"));
  const std::vector<std::string> jobs = After("] job ", launcher.output());
  ASSERT_EQ(jobs.size(), 4);
  EXPECT_THAT(jobs, testing::Each(jobs[0]));
  EXPECT_THAT(jobs[0], ContainsRegex("^default [0-9a-f]{16} 127.0.0.1:[1-9][0-9]* 1s$"));
}

TEST(Run, GivesEachReplicaItsOwnGpus) {
  const auto shares = [](const std::string& layout, const std::string& visible) {
    ChildProcess launcher(
        Shell(layout, "[ $RANK != 0 ] || echo gpus $LIGHTSHIP_REPLICA=$CUDA_VISIBLE_DEVICES",
              {{"CUDA_VISIBLE_DEVICES", visible}}));
    EXPECT_EQ(launcher.Wait(), 0);
    return After("] gpus ", launcher.output());
  };
  using testing::UnorderedElementsAre;
  EXPECT_THAT(shares("--replicas 2 --ranks-per-replica 2", "7, 5,GPU-a,2,3"),
              UnorderedElementsAre("a=7,5", "b=GPU-a,2"));
  EXPECT_THAT(shares("--replicas 3", "0,1"), UnorderedElementsAre("a=0", "b=1", "c=0"));
  EXPECT_THAT(shares("--replicas 2", "0,-1,1"), UnorderedElementsAre("a=0,-1,1", "b=0,-1,1"));
}

TEST(Run, CountsTheMachinesGpusByTheirFiles) {
  const TempDir devices;
  for (const char* name : {"nvidia2", "nvidia5", "nvidiactl", "nvidia-uvm", "null"}) {
    std::ofstream(devices.path() + "/" + name) << "";
  }
  EXPECT_THAT(launcher::VisibleGpus({}, devices.path()), testing::ElementsAre("0", "1"));
}

TEST(Run, PassesArgumentsUntouched) {
  ChildProcess launcher(Launch("--replicas 1", {"printf", "<%s>", "$(id); *", "", "--replicas",
                                                "--", "[a,b]", "--help", "run"}));
  ASSERT_EQ(launcher.Wait(), 0);
  EXPECT_THAT(launcher.output(),
              HasSubstr("[a] <$(id); *><><--replicas><--><[a,b]><--help><run>\n"));
}

TEST(Run, KeepsLinesWholeAndHarmlessAndCopiesThemToTheLog) {
  const TempDir folder;
  ChildProcess launcher(Shell("--replicas 2 --log " + folder / "log",
                              R"(seq -f 'line %g.' 30000; printf '\033[2Jlast')"));
  ASSERT_EQ(launcher.Wait(), 0);
  const std::string output = launcher.output();
  for (const std::string replica : {"[a] ", "[b] "}) {
    const std::vector<std::string> lines = After(replica, output);
    ASSERT_EQ(lines.size(), 30001);
    for (int i = 0; i < 30000; ++i) ASSERT_EQ(lines[i], absl::StrCat("line ", i + 1, "."));
    EXPECT_EQ(lines.back(), "\\x1b[2Jlast");
  }
  EXPECT_TRUE(ReadFile(folder / "log") == output + "\n");
}

TEST(Run, GoesOnWhenTheLogIsFull) {
  ChildProcess launcher(Shell("--replicas 1 --log /dev/full", "echo done"));
  EXPECT_EQ(launcher.Wait(), 0);
  EXPECT_THAT(launcher.output(), HasSubstr("going on without it"));
}

TEST(Run, RestartsAReplicaWholeOnAFreshPort) {
  const TempDir folder;
  ChildProcess launcher(Shell("--replicas 1 --ranks-per-replica 2", R"(
      cd "$FOLDER"; echo port $MASTER_PORT
      if [ -e failed ]; then exit 0; fi
      if [ $RANK = 0 ]; then trap '' TERM; echo pid $$; touch ready; exec sleep 600; fi
      until [ -e ready ]; do sleep 0.01; done
      touch failed; exit 3)",
                              {{"FOLDER", folder.path()}}));
  ASSERT_EQ(launcher.Wait(), 0);
  EXPECT_THAT(launcher.output(), HasSubstr("a/1 exited with status 3; restarting"));
  EXPECT_FALSE(AnyRuns(AwaitPids(launcher, 1)));
  const std::vector<std::string> ports = After("] port ", launcher.output());
  EXPECT_THAT(ports, testing::ElementsAre(ports[0], ports[0], Not(ports[0]), ports.back()));
  EXPECT_EQ(std::set(ports.begin(), ports.end()).size(), 2);
}

TEST(Run, ACrashLoopFailsTheRun) {
  ChildProcess launcher(Shell("--replicas 1", "echo try; exit 4"));
  EXPECT_EQ(launcher.Wait(), 1);
  EXPECT_EQ(After("[a] try", launcher.output()).size(), 5);
  EXPECT_THAT(launcher.output(), ContainsRegex("lightship run: crash loop.*status 4"));
}

TEST(Run, SaysWhyACommandCannotBeRun) {
  const TempDir folder;
  WriteFile(folder / "plain", "");
  WriteFile(folder / "bare", "echo a shell ran this\n");
  WriteFile(folder / "orphan", "#!/no/such/interpreter\n");
  for (const char* name : {"bare", "orphan"}) {
    std::filesystem::permissions(folder / name, std::filesystem::perms::owner_all);
  }
  const std::map<std::string, std::string> cases = {
      {"no-such-program", "not on PATH"},   {"echo hello", "drop the quotes"},
      {folder / "missing", "No such file"}, {folder / "plain", "execute permission"},
      {folder / "bare", "needs a #! line"}, {folder / "orphan", "interpreter"}};
  for (const auto& [program, why] : cases) {
    ChildProcess launcher(Launch("--replicas 2", {program}));
    EXPECT_EQ(launcher.Wait(), 1);
    EXPECT_THAT(launcher.output(), ContainsRegex("lightship run: cannot run .*" + why));
  }
}

TEST(Run, RefusesBadFlags) {
  const std::map<std::string, std::string> cases = {
      {"--seed 1", "--replicas is required"},
      {"--replicas 1 --nodes-per-replica 2", "--nodes-per-replica needs --address"},
      {"--address 127.0.0.1:port", "--address: "},
      {"--address 127.0.0.1:1 --kill-every 1s", "--kill-every cannot go with --address"},
      {"--address 127.0.0.1:1 --http off", "--http cannot go with --address"},
      {"--address 127.0.0.1:1 --ranks-per-replica 3 --nodes-per-replica 2", "a multiple of"},
      {"--replicas 0", "--replicas must be at least 1"},
      {"--replicas three", "--replicas: \"three\" is not a whole number"},
      {"--replicas 1 --ranks-per-replica -1", "--ranks-per-replica must be"},
      {"--replicas 65536 --ranks-per-replica 65536", "at most 256"},
      {"--replicas 2 --kill-every often", "--kill-every: \"often\" is not a duration"},
      {"--replicas 2 --kill-every 0", "--kill-every must be more than 0"},
      {"--replicas 2 --kill-until-step 5", "needs --kill-every"},
      {"--replicas 2 --max-restarts -1", "--max-restarts must not be negative"},
      {"--replicas 2 --kill-evry 5s", "--kill-evry"}};
  for (const auto& [flags, why] : cases) {
    ChildProcess launcher(Launch(flags, {"true"}));
    EXPECT_EQ(launcher.Wait(), 2) << flags;
    EXPECT_THAT(launcher.output(), HasSubstr(why));
  }
  ChildProcess launcher(Launch("--replicas 2", {}));
  EXPECT_EQ(launcher.Wait(), 2);
  EXPECT_THAT(launcher.output(), HasSubstr("no command"));
}

// A rank that ignores SIGTERM, with a child that does too, and one in a session of its own.
constexpr const char* kStubborn = R"(
    trap '' TERM; echo pid $$
    sleep 600 & echo pid $!
    setsid sh -c 'echo pid $$; exec sleep 600' &
    wait)";

TEST(Run, AStopSignalLeavesNoProcess) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // The tests themselves may be running under nohup.
    ChildProcess launcher(Within(R"(exec env --default-signal "$@")",
                                 Shell("--replicas 2 --stop-grace 100ms", kStubborn)));
    const std::vector<std::string> pids = AwaitPids(launcher, 6);
    ASSERT_TRUE(AnyRuns(pids));
    launcher.Signal(signal);
    EXPECT_EQ(launcher.Wait(), 128 + signal);
    EXPECT_FALSE(AnyRuns(pids));
  }
}

TEST(Run, ASecondSignalCutsTheGraceShort) {
  ChildProcess launcher(Shell("--replicas 1 --stop-grace 1h", kStubborn));
  const std::vector<std::string> pids = AwaitPids(launcher, 3);
  launcher.Signal(SIGINT);
  launcher.AwaitLine("stopping the replicas");
  launcher.Signal(SIGINT);
  EXPECT_EQ(launcher.Wait(), 128 + SIGINT);
  EXPECT_FALSE(AnyRuns(pids));
}

TEST(Run, ATrainerBehindAWrapperGetsItsGraceToo) {
  ChildProcess launcher(Shell("--replicas 1 --stop-grace 1h", R"(
      sh -c 'trap "sleep 0.2; echo saved; exit 75" TERM; echo ready; while :; do sleep 0.05; done'
      echo not reached)"));
  launcher.AwaitLine("[a] ready");
  launcher.Signal(SIGTERM);
  EXPECT_EQ(launcher.Wait(), 128 + SIGTERM);
  EXPECT_THAT(launcher.output(), HasSubstr("[a] saved"));
}

TEST(Run, KillingTheLauncherKillsRanksAndTheirChildren) {
  ChildProcess launcher(Shell("--replicas 2", "echo pid $$; sleep 600 & echo pid $!; wait"));
  const std::vector<std::string> pids = AwaitPids(launcher, 4);
  launcher.Signal(SIGKILL);
  Await("the ranks to die", [&] { return !AnyRuns(pids); });
}

TEST(Run, ASuccessfulRunLeavesNoProcessEither) {
  ChildProcess launcher(
      Shell("--replicas 1", "sleep 600 & echo pid $!; setsid sleep 600 & echo pid $!"));
  EXPECT_EQ(launcher.Wait(), 0);
  EXPECT_FALSE(AnyRuns(AwaitPids(launcher, 2)));
}

TEST(Run, LeavesAloneAChildThatItInherited) {
  ChildProcess launcher(
      Within(R"(exec "$@" > >(cat; echo the reader lived))", Launch("--replicas 1", {"true"})));
  EXPECT_EQ(launcher.Wait(), 0);
  EXPECT_THAT(launcher.output(), HasSubstr("the reader lived"));
}

TEST(Run, StopsWhenItsReaderGoes) {
  ChildProcess launcher(Within(R"(set -o pipefail; "$@" | grep -m 1 pid)",
                               Shell("--replicas 1", "echo pid $$; exec yes")));
  EXPECT_EQ(launcher.Wait(), 1);
  EXPECT_THAT(launcher.output(), HasSubstr("cannot write to standard output"));
  EXPECT_FALSE(AnyRuns(AwaitPids(launcher, 1)));
}

TEST(Run, HearsSignalsWhileItsReaderIsStuck) {
  const TempDir folder;
  // The pipe is held open and never read. The log shows when there is more than it can take.
  ChildProcess launcher(Within(
      R"(mkfifo "$PIPE"; exec "$@" 1<>"$PIPE")",
      Shell("--replicas 1 --log " + folder / "log", "exec yes", {{"PIPE", folder / "pipe"}})));
  Await("the pipe to fill", [&] {
    return std::filesystem::exists(folder / "log") &&
           std::filesystem::file_size(folder / "log") > 200'000;
  });
  launcher.Signal(SIGTERM);
  EXPECT_EQ(launcher.Wait(), 128 + SIGTERM);
  EXPECT_LT(std::filesystem::file_size(folder / "log"), 2'000'000) << "the rank was not held back";
}

}  // namespace
}  // namespace lightship::test
