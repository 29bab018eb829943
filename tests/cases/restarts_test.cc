// Lighthouses and whole jobs are killed and started again.

#include <csignal>
#include <random>
#include <thread>

#include "tests/cases/case.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

using ::testing::Ge;

const Names kAll = {"a", "b", "c"};

// Kills it at random moments of a running job. Each time, all must commit again.
void KillAndRestart(LighthouseProcess& lighthouse, Job& job, int kills) {
  std::mt19937 random(3);  // NOLINT(cert-msc51-cpp)
  Event last = StartAll(job, kAll);
  for (int kill = 0; kill < kills; ++kill) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 5000));
    lighthouse.Kill();
    lighthouse.Start();
    const Event next = job.AwaitCommit(kAll);
    EXPECT_GT(next.step, last.step);
    EXPECT_GE(next.epoch, last.epoch);
    last = next;
  }
}

// The parameter is the number of ranks in a replica.
class LighthouseRestart : public ::testing::TestWithParam<int> {
 protected:
  Options With(const LighthouseProcess& lighthouse, Options options) const {
    options.ranks_per_replica = GetParam();
    return Patient(lighthouse.address(), std::move(options));
  }

  const TempDir store_;
  const Script script_ = {.step_time = std::chrono::microseconds(200)};
};
INSTANTIATE_TEST_SUITE_P(, LighthouseRestart, ::testing::Values(1, 2),
                         [](const auto& ranks) { return std::to_string(ranks.param) + "Ranks"; });

TEST_P(LighthouseRestart, WithItsFileStoreCostsNoTrainerAndNoStep) {
  LighthouseProcess lighthouse("file:" + store_.path());
  lighthouse.Start();
  Job job(Job::kProcesses, With(lighthouse, {}), script_);
  KillAndRestart(lighthouse, job, /*kills=*/8);
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
  job.Start({"d"});
  job.Finish({"a", "b", "c", "d"});
}

TEST_P(LighthouseRestart, WithAWipedStoreCostsNoTrainerAndNoState) {
  LighthouseProcess lighthouse("memory:");
  lighthouse.Start();
  // With no record, it waits heartbeat_timeout for the ranks that it cannot know of.
  Job job(Job::kProcesses,
          With(lighthouse, {.min_replicas = 3, .heartbeat_timeout = absl::Seconds(1.5)}), script_);
  job.allowances.failover = true;
  KillAndRestart(lighthouse, job, /*kills=*/2);
  job.Start({"d"});
  job.Finish({"a", "b", "c", "d"});
}

TEST_P(LighthouseRestart, NoticesATrainerThatDiedMeanwhile) {
  LighthouseProcess lighthouse("file:" + store_.path());
  lighthouse.Start();
  Job job(Job::kProcesses, With(lighthouse, {.heartbeat_timeout = absl::Seconds(2)}), script_);
  job.allowances.failover = true;
  StartAll(job, kAll);
  lighthouse.Kill();
  job.Kill("a");
  lighthouse.Start();
  job.Finish({"b", "c"});
}

TEST(FrozenLighthouse, DropsNobodyWhenItIsThawed) {
  constexpr std::chrono::seconds kTimeout{2};
  LighthouseProcess lighthouse("memory:");
  lighthouse.Start();
  Job job(Job::kProcesses,
          Patient(lighthouse.address(), {.heartbeat_timeout = absl::FromChrono(kTimeout)}));
  const Event before = StartAll(job, kAll);
  lighthouse.process().Signal(SIGSTOP);
  std::this_thread::sleep_for(kTimeout * 1.25);
  lighthouse.process().Signal(SIGCONT);
  EXPECT_EQ(job.AwaitCommit(kAll).epoch, before.epoch);
  job.Finish(kAll);
}

using JobRestart = InBothHealModes;
INSTANTIATE_IN_BOTH_HEAL_MODES(JobRestart);

TEST_P(JobRestart, AReplicaRestartedAfterTheEndExitsCleanlyAndSoDoesTheSpare) {
  Job job(Job::kProcesses, With({.run_id = "run-1", .max_replicas = 3}));
  StartAll(job, kAll);
  const int64_t last_step = job.Hold(kAll);
  job.script.steps = last_step + 1;
  job.Start({"spare"});
  lighthouse_.AwaitRole("spare", Role::kWaiting);
  for (const std::string& name : kAll) job.Send(name, "steps " + std::to_string(job.script.steps));
  job.Give("c", {Point::kInAllreduce, Action::kKill});
  job.Resume(kAll);
  EXPECT_EQ(job.Wait("c"), -SIGKILL);
  for (const char* name : {"a", "b"}) {
    EXPECT_EQ(job.Wait(name), 0);
    EXPECT_EQ(job.AwaitEvent(name, Kind::kLeft).text, "finished");
    EXPECT_EQ(job.AwaitEvent(name, Kind::kLeft).step, job.script.steps);
  }

  job.Start({"c"});
  for (const char* name : {"c", "spare"}) {
    EXPECT_EQ(job.Wait(name), 0);
    EXPECT_EQ(job.AwaitEvent(name, Kind::kLeft).text, "finished_elsewhere");
    EXPECT_THAT(job.events(name, Kind::kBegan), IsEmpty());
  }
}

TEST_P(JobRestart, FromCheckpointsOfDifferentAgesTakesTheNewestAndReportsTheRollback) {
  const TempDir checkpoints;
  Job job(Job::kProcesses, With({.min_replicas = 3, .restart_grace = absl::Milliseconds(200)}));
  job.allowances.rollbacks = 1;
  const auto start = [&](const std::string& name, const std::vector<Cue>& cues) {
    job.script.checkpoint = checkpoints / name;
    job.Start({name}, cues);
  };
  for (const auto& [name, age] : {std::pair("a", 5), std::pair("b", 23), std::pair("c", 11)}) {
    start(name, {{Point::kBeforeStart, Action::kSave, age}, {Point::kStarted, Action::kKill, 37}});
  }
  for (const std::string& name : kAll) EXPECT_EQ(job.Wait(name), -SIGKILL);

  for (const std::string& name : kAll) start(name, {});
  const uint64_t newest = job.AwaitEvent("b", Kind::kConnected).hash;
  for (const std::string& name : kAll) {
    const Event first = job.AwaitEvent(name, Kind::kBegan);
    EXPECT_EQ(first.step, 23);
    EXPECT_EQ(first.hash, newest);
  }
  const std::string report = lighthouse_.AwaitEvent(LighthouseKind::kRolledBack).text;
  EXPECT_THAT(report, AllOf(HasSubstr("23"), HasSubstr("37")));
  for (const std::string& name : kAll) job.trainer(name).process().AwaitLine(report);
  job.Finish(kAll);
  EXPECT_THAT(job.events("a", Kind::kCommitted), Each(Field(&Event::step, Ge(23))));
}

}  // namespace
}  // namespace lightship::test
