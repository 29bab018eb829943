// How long a fault costs the survivors: the time from a signal to their next commit without the
// victim. Three trainer processes with default settings and a small model run against
// `lightship lighthouse` with the file store. Then what an overlapped join costs three others
// whose steps take 100 ms. Exits with 1 if a target is missed or the history is wrong.
//
//   recovery_benchmark [KILLS [FREEZES [SEED [JOINS]]]]

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <exception>
#include <map>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "tests/support/job.h"
#include "tests/support/lighthouses.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr double kKillTargetMs = 50;
constexpr double kFreezeTargetMs = 2000 + 200;  // The default heartbeat_timeout, and a margin.
constexpr double kJoinTargetMs = 5;

// Signals fall anywhere in a step, and freezes anywhere between two heartbeats too.
constexpr std::chrono::microseconds kKillSpread{20'000};
constexpr std::chrono::microseconds kFreezeSpread{500'000};

class Experiment {
 public:
  explicit Experiment(uint64_t seed) : random_(seed) {
    lighthouse_.Start();
    job_.Start(all_);
    job_.AwaitCommit(all_);
  }

  // In milliseconds, ascending.
  std::vector<double> Measure(int signal, int faults) {
    std::vector<double> times(faults);
    std::ranges::generate(times, [&] { return Milliseconds(Fault(signal)).count(); });
    std::ranges::sort(times);
    return times;
  }

 private:
  Duration Fault(int signal) {
    std::string& victim = all_[random_() % all_.size()];
    Names survivors = all_;
    std::erase(survivors, victim);
    const auto spread = signal == SIGKILL ? kKillSpread : kFreezeSpread;
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % spread.count()));

    const Time signalled = Clock::now();
    job_.Signal(victim, signal);
    // The trainers stamp their own events, so the time at which this wakes does not count.
    const Time recovered = job_.AwaitCommit(survivors, signalled).time;

    job_.Kill(victim);
    // The lighthouse holds back a name that keeps failing, and the next fault would have to wait.
    victim = absl::StrCat("r", ++replaced_);
    job_.Start({victim});
    job_.AwaitCommit(all_);
    return recovered - signalled;
  }

  Names all_ = {"a", "b", "c"};
  int replaced_ = 0;
  std::mt19937_64 random_;
  TempDir store_;
  LighthouseProcess lighthouse_{"file:" + store_.path()};
  Job job_{Job::kProcesses,
           {.address = lighthouse_.address()},
           {.shard_size = 10'000, .step_time = std::chrono::milliseconds(1)}};
};

// For each join: the time beyond a usual step that one of the others takes for each of its steps,
// from the joiner's start to the second commit that it contributes to. In milliseconds, ascending.
std::vector<double> MeasureJoins(int joins) {
  if (joins == 0) return {};
  const TempDir store;
  LighthouseProcess lighthouse("file:" + store.path());
  lighthouse.Start();
  Job job(Job::kProcesses, {.address = lighthouse.address(), .heal = HealMode::kOverlapped},
          {.shard_size = 1000, .step_time = std::chrono::milliseconds(100)});
  const Names others = {"a", "b", "c"};
  const Names all = {"a", "b", "c", "d"};
  job.Start(others);
  // The test trainer sleeps even in a step with no batches, in which a real one computes nothing.
  job.script.step_time = std::chrono::milliseconds(50);
  std::vector<std::pair<int64_t, int64_t>> spans;  // The steps before and after each join.
  while (std::ssize(spans) < joins) {
    const int64_t before = job.AwaitCommit(others).step;
    job.Start({"d"});
    const int64_t first = job.AwaitCommit(all).step;
    job.AwaitCommit(all);
    spans.emplace_back(before, first + 1);
    job.Kill("d");
  }

  const std::vector<Event> commits = job.events("a", Event::Kind::kCommitted);
  std::vector<Duration> usual;  // Of the steps that followed another of their epoch.
  std::map<int64_t, Time> committed_at;
  for (size_t i = 0; i < commits.size(); ++i) {
    committed_at[commits[i].step] = commits[i].time;
    if (i >= 2 && commits[i].epoch == commits[i - 2].epoch) {
      usual.push_back(commits[i].time - commits[i - 1].time);
    }
  }
  std::ranges::sort(usual);
  std::vector<double> lost;
  lost.reserve(spans.size());
  for (const auto& [before, after] : spans) {
    const Duration taken = committed_at.at(after) - committed_at.at(before);
    lost.push_back(Milliseconds(taken - (after - before) * usual.at(usual.size() / 2)).count());
  }
  std::ranges::sort(lost);
  return lost;
}

double Quantile(const std::vector<double>& sorted, double fraction) {
  return sorted.at(static_cast<size_t>(std::ceil(fraction * static_cast<double>(sorted.size()))) -
                   1);
}

// Returns whether that quantile of the times is within the target.
bool Report(const char* name, const std::vector<double>& times, double quantile, double target) {
  if (times.empty()) return true;
  const bool met = Quantile(times, quantile) <= target;
  std::printf("%-8s %6zu %10.1f %10.1f %10.1f   %s within %.0f ms: %s\n", name, times.size(),
              Quantile(times, 0.5), Quantile(times, 0.99), times.back(),
              quantile < 1 ? "median" : "max", target, met ? "met" : "MISSED");
  return met;
}

int Run(int kills, int freezes, uint64_t seed, int joins) {
  std::optional<Experiment> experiment(std::in_place, seed);
  std::printf("%-8s %6s %10s %10s %10s   target\n", "event", "count", "median ms", "p99 ms",
              "max ms");
  const bool kills_met = Report("SIGKILL", experiment->Measure(SIGKILL, kills), 0.5, kKillTargetMs);
  const bool freezes_met =
      Report("SIGSTOP", experiment->Measure(SIGSTOP, freezes), 1, kFreezeTargetMs);
  experiment.reset();  // Checks the history.
  const bool joins_met = Report("join", MeasureJoins(joins), 0.5, kJoinTargetMs);
  return kills_met && freezes_met && joins_met && !Failing() ? 0 : 1;
}

}  // namespace
}  // namespace lightship::test

int main(int argc, char** argv) try {
  const auto argument = [&](int index, int fallback) {
    if (index >= argc) return fallback;
    int value = 0;
    if (absl::SimpleAtoi(argv[index], &value) && value >= 0) return value;
    throw std::invalid_argument("usage: recovery_benchmark [KILLS [FREEZES [SEED [JOINS]]]]");
  };
  return lightship::test::Run(argument(1, 200), argument(2, 30), argument(3, 1), argument(4, 40));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
