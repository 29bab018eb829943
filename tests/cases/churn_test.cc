// Nothing piles up in a job that lives through many joins and deaths.

#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "tests/cases/case.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

struct Usage {
  int64_t descriptors = 0;
  int64_t threads = 0;
  int64_t memory_kib = 0;
};

Usage UsageOf(const ChildProcess& process) {
  const std::string proc = absl::StrCat("/proc/", process.pid());
  const std::string status = ReadFile(proc + "/status");
  const auto field = [&](const std::string& name) {
    return std::stoll(status.substr(status.find(name) + name.size()));
  };
  return {std::distance(std::filesystem::directory_iterator(proc + "/fd"), {}), field("Threads:"),
          field("RssAnon:")};
}

uintmax_t BytesIn(const std::string& directory) {
  uintmax_t bytes = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(directory)) {
    std::error_code renamed_meanwhile;
    const uintmax_t size = entry.file_size(renamed_meanwhile);
    if (!renamed_meanwhile) bytes += size;
  }
  return bytes;
}

// Each joiner has a new name. They take turns in the heal modes and in where they die.
void JoinAndDie(Job& job, int from, int to) {
  constexpr int kAtOnce = 2;
  constexpr std::array kPoints = {Point::kStarted, Point::kInAllreduce, Point::kBeforeVote};
  const auto name = [](int joiner) { return absl::StrCat("joiner-", 1000 + joiner); };
  for (int joiner = from; joiner < to + kAtOnce; ++joiner) {
    if (joiner - kAtOnce >= from) {
      ASSERT_EQ(job.Wait(name(joiner - kAtOnce)), -SIGKILL);
    }
    if (joiner >= to) continue;
    job.options.heal = joiner % 2 == 0 ? HealMode::kBlocking : HealMode::kOverlapped;
    job.Start({name(joiner)}, {{kPoints.at(joiner % kPoints.size()), Action::kKill}});
  }
}

TEST(Churn, DescriptorsThreadsMemoryAndTheRecordLevelOff) {
  const TempDir store;
  LighthouseProcess lighthouse("file:" + store.path());
  lighthouse.Start();
  // The state is large enough that a leak of a heal's copy would show in the memory used.
  Job job(Job::kProcesses, Patient(lighthouse.address()),
          {.counters = 4096, .step_time = std::chrono::milliseconds(5)});
  const Names survivors = {"a", "b"};
  StartAll(job, survivors);
  const std::array processes = {&lighthouse.process(), &job.trainer("a").process(),
                                &job.trainer("b").process()};

  ASSERT_NO_FATAL_FAILURE(JoinAndDie(job, 0, 150));
  job.AwaitCommit(survivors);
  std::vector<Usage> early;
  early.reserve(processes.size());
  for (const ChildProcess* process : processes) early.push_back(UsageOf(*process));
  const uintmax_t early_record = BytesIn(store.path());

  ASSERT_NO_FATAL_FAILURE(JoinAndDie(job, 150, 500));
  job.AwaitCommit(survivors);
  // The margins are far below one descriptor, one thread, 4 KiB or a name for each join.
  for (size_t i = 0; i < processes.size(); ++i) {
    const Usage late = UsageOf(*processes.at(i));
    std::cout << "process " << i << ": descriptors " << early[i].descriptors << " to "
              << late.descriptors << ", threads " << early[i].threads << " to " << late.threads
              << ", KiB " << early[i].memory_kib << " to " << late.memory_kib << "\n";
    EXPECT_LE(late.descriptors, early[i].descriptors + 8);
    EXPECT_LE(late.threads, early[i].threads + 8);
    EXPECT_LE(late.memory_kib, early[i].memory_kib + 1024);
  }
  std::cout << "store: " << early_record << " to " << BytesIn(store.path()) << " bytes\n";
  EXPECT_LE(BytesIn(store.path()), early_record + 3000);
  job.Finish(survivors);
}

}  // namespace
}  // namespace lightship::test
