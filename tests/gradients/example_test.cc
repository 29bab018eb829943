// examples/sharded under `lightship run`.

#include <gtest/gtest.h>

#include <csignal>
#include <string>

#include "tests/launcher/launch.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

// Waits for `text` from `position` on, and moves `position` past it.
void Skip(const ChildProcess& launcher, const std::string& text, size_t& position) {
  Await(text, [&] { return launcher.output().find(text, position) != std::string::npos; });
  position = launcher.output().find(text, position) + text.size();
}

double NumberAfter(const ChildProcess& launcher, const std::string& text, size_t& position) {
  Skip(launcher, text, position);
  return std::stod(launcher.output().substr(position));
}

struct Report {
  int step = 0;
  double loss = 0;
  double norm = 0;
};

// The next line that starts with `start`, which the step's number follows.
Report NextReport(const ChildProcess& launcher, const std::string& start, size_t position) {
  return {static_cast<int>(NumberAfter(launcher, start, position)),
          NumberAfter(launcher, "loss ", position), NumberAfter(launcher, "norm ", position)};
}

TEST(ShardedExample, LearnsThroughAKillWhatOneProcessLearnsWithout) {
  ChildProcess job(Launch("--replicas 2 --ranks-per-replica 2",
                          {"sh", "-c", R"(echo pid $$; exec "$0" 1000000000)", SHARDED_EXAMPLE}));
  size_t position = 0;
  const auto victim = static_cast<pid_t>(NumberAfter(job, "[b/1] pid ", position));
  Skip(job, ", 2 replicas", position);
  ASSERT_EQ(kill(victim, SIGKILL), 0);
  Skip(job, "[b/1] pid ", position);
  Skip(job, "b was healed", position);
  Skip(job, ", 2 replicas", position);
  const Report faulty = NextReport(job, "/0] step ", position);
  job.Signal(SIGTERM);
  EXPECT_EQ(job.Wait(), 128 + SIGTERM);

  const std::string steps = std::to_string(faulty.step);
  ChildProcess alone(Launch("--replicas 1", {SHARDED_EXAMPLE, steps}));
  ASSERT_EQ(alone.Wait(), 0);
  const Report first = NextReport(alone, "] step ", 0);
  const Report last = NextReport(alone, "] step ", alone.output().find("] step " + steps + ":"));
  EXPECT_GT(first.norm, 0.5) << "nothing was clipped";
  EXPECT_LT(last.loss, first.loss / 4);
  EXPECT_NEAR(faulty.loss, last.loss, 1e-4);
  EXPECT_NEAR(faulty.norm, last.norm, 1e-4);
}

}  // namespace
}  // namespace lightship::test
