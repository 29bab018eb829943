// Two jobs train through episodes of random faults. See docs/testing.md.

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "tests/chaos/faults.h"
#include "tests/support/team.h"

namespace lightship::test {
namespace {

const Names kReplicas = {"a", "b", "c"};

uint64_t Setting(const char* name, uint64_t otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : std::stoull(value);
}

void Say(const std::string& line) { std::cout << line + "\n" << std::flush; }

Options WithShortTimeouts(const std::string& address, Options options) {
  options.min_replicas = 2;
  options.heartbeat_timeout = absl::Seconds(1);
  options.straggler_timeout = absl::Milliseconds(2500);
  options.lighthouse_timeout = absl::Minutes(10);
  options.audit_every = 10;
  return Patient(address, std::move(options));
}

void Play(const std::vector<Fault>& faults) {
  std::multimap<Duration, std::pair<std::string, std::function<void()>>> moves;
  for (const Fault& fault : faults) {
    moves.insert({fault.from, {"begin: " + fault.what, fault.begin}});
    moves.insert({fault.until(), {"end: " + fault.what, fault.end}});
  }
  const Time start = Clock::now();
  for (const auto& [when, move] : moves) {
    std::this_thread::sleep_until(start + when);
    Say(move.first);
    move.second();
  }
}

// CheckHistory cannot know when a failover excuses two verdicts. So this checks that each rank that
// heard false for a committed step was given the failover as the reason.
void ExpectEachFalseForACommitToBeExcused(const Job& job, int64_t last_step) {
  std::set<std::pair<int64_t, int64_t>> commits;
  for (const Event& event : job.events(Event::Kind::kCommitted)) {
    commits.emplace(event.epoch, event.step);
  }
  for (const Event& event : job.events(Event::Kind::kAborted)) {
    if (event.step > last_step || !commits.contains({event.epoch, event.step})) continue;
    EXPECT_THAT(event.text, ::testing::HasSubstr("did not report to a new lighthouse"))
        << "it heard false for a committed step: " << event.ToString();
  }
}

class Chaos : public ClusterTest {
 protected:
  // Returns how long both jobs took to commit again. A replica that has failed often may be held
  // back.
  Duration RecoverAndCheck() {
    const Time mended = Clock::now();
    Time recovered = mended;
    cluster_->AwaitServices();
    for (Job* job : jobs_) {
      const Event commit = job->AwaitAnyCommit(mended);
      recovered = std::max(recovered, commit.time);
      // The other ranks' logs of the latest step may still be on their way.
      const int64_t settled = commit.step - 2;
      EXPECT_THAT(job->CheckUpTo(settled), ::testing::IsEmpty());
      EXPECT_THAT(job->events(Event::Kind::kFailed), ::testing::IsEmpty());
      ExpectEachFalseForACommitToBeExcused(*job, settled);
    }
    return recovered - mended;
  }

  void Summarise(std::vector<Duration> recoveries) const {
    for (const Job* job : jobs_) {
      std::set<int64_t> aborts;
      for (const Event& event : job->events(Event::Kind::kAborted)) aborts.insert(event.epoch);
      const Event last = job->events(Event::Kind::kCommitted).back();
      Say(absl::StrCat("summary: ", *job->options.job, " committed ", last.step + 1, " steps in ",
                       last.epoch, " epochs, and aborted ", aborts.size()));
    }
    std::ranges::sort(recoveries);
    Say(absl::StrCat("summary: after ", recoveries.size(),
                     " episodes both jobs had committed within ",
                     base::FormatDuration(recoveries.at(recoveries.size() / 2)),
                     " at the median, and ", base::FormatDuration(recoveries.back()), " at most"));
  }

  std::vector<Job*> jobs_;
};

TEST_F(Chaos, KillsFreezesAndPartitionsBreakNoPromise) {
  const uint64_t seed = Setting("LIGHTSHIP_CHAOS_SEED", 1);
  const size_t total = Setting("LIGHTSHIP_CHAOS_FAULTS", 27);
  const Script script = {.shard_size = 1024, .step_time = std::chrono::milliseconds(80)};
  // The first job can bypass its sidecars and reach a lighthouse directly, and the second cannot.
  Job sharded(
      Job::kProcesses,
      WithShortTimeouts(absl::StrCat(Cluster::kSidecar, ",", cluster_->lighthouses()),
                        {.job = "sharded", .ranks_per_replica = 2, .heal = HealMode::kRolling}),
      script);
  sharded.script.counters = 32 << 10;
  Job plain(Job::kProcesses,
            WithShortTimeouts(Cluster::kSidecar,
                              {.job = "plain", .global_batches = 5, .heal = HealMode::kOverlapped}),
            script);
  jobs_ = {&sharded, &plain};
  for (Job* job : jobs_) {
    job->allowances.failover = true;
    // That outlasts the longest hold, of 60 straggler_timeouts, and TCP's longest back-off.
    job->patience = std::chrono::minutes(3);
    cluster_->Place(*job);
    job->Start(kReplicas);
  }
  for (Job* job : jobs_) job->AwaitCommit(kReplicas);

  FaultGenerator generator(seed, *cluster_, jobs_, kReplicas);
  std::vector<Duration> recoveries;
  for (size_t dealt = 0; dealt < total;) {
    const std::vector<Fault> faults = generator.NextEpisode(total - dealt);
    std::string episode = absl::StrCat("LIGHTSHIP_CHAOS_SEED=", seed);
    for (const Fault& fault : faults) {
      absl::StrAppend(&episode, "; fault ", ++dealt, ": ", fault.what, " from ", fault.from.count(),
                      " to ", fault.until().count(), " ms");
    }
    Say(episode);
    try {
      Play(faults);
      recoveries.push_back(RecoverAndCheck());
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    ASSERT_FALSE(HasFailure()) << episode;
  }
  for (Job* job : jobs_) job->Finish(kReplicas);
  Summarise(recoveries);
}

}  // namespace
}  // namespace lightship::test
