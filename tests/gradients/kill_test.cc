// Real processes and SIGKILL, against a single process that trains on the same batches.

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/gradients/journal.h"
#include "tests/support/child_process.h"
#include "tests/support/lighthouses.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using Kind = Note::Kind;

struct Mode {
  std::string name;
  int global_batches = 0;  // With 0, each replica gets two batches.
  std::string heal;
  int ranks = 1;
  int kills = 50;
};

// Learners as processes. Each start of a replica has a name of its own.
class Fleet {
 public:
  Fleet(std::string address, Mode mode)
      : journal(mode.ranks, mode.global_batches),
        address_(std::move(address)),
        mode_(std::move(mode)) {
    Join();
    AwaitCommit();  // So that the job starts from this one's weights.
    while (alive_.size() < 3) Join();
    AwaitAll();
  }

  void Join() {
    const size_t seed = replicas_.size();
    Replica& replica = replicas_.emplace_back(Replica{absl::StrCat("r", seed)});
    for (int rank = 0; rank < mode_.ranks; ++rank) {
      replica.ranks.push_back(std::make_unique<ChildProcess>(
          ChildProcess::Spec{.command = {LIGHTSHIP_TEST_LEARNER, std::to_string(seed)},
                             .environment = EnvironmentOf(replica.name, rank),
                             .label = absl::StrCat(replica.name, "/", rank),
                             .consume = [this](const std::string& line) {
                               const std::optional<Note> note = Note::Parse(line);
                               if (note) journal.Add(*note);
                               return note.has_value();
                             }}));
    }
    alive_.push_back(seed);
  }

  void Kill(size_t seed) {
    for (const auto& rank : replicas_[seed].ranks) rank->Signal(SIGKILL);
    for (const auto& rank : replicas_[seed].ranks) EXPECT_EQ(rank->Wait(), -SIGKILL);
    std::erase(alive_, seed);
  }

  // Waits for a step that was not decided yet, and returns the replicas seen to commit one.
  std::vector<size_t> AwaitCommit(size_t at_least = 1) {
    const int64_t since = journal.steps() + 1;
    std::vector<size_t> holders;
    Await("a commit", [&] {
      holders = alive_;
      std::erase_if(holders, [&](size_t i) { return journal.steps(replicas_[i].name) <= since; });
      return holders.size() >= at_least;
    });
    return holders;
  }

  void AwaitAll() { AwaitCommit(alive_.size()); }

  const std::vector<size_t>& alive() const { return alive_; }

  // Ends the job once no returned batch can be outstanding, and checks all that it did.
  void Check() {
    for (int i = 0; i < 3; ++i) AwaitAll();
    const int64_t steps = journal.steps();
    while (!alive_.empty()) Kill(alive_.back());
    journal.RollBack(steps);
    for (const Replica& replica : replicas_) {
      EXPECT_EQ(journal.Wasted(replica.name), 0) << replica.name;
    }
    ::testing::Test::RecordProperty("largest_error", absl::StrCat(journal.Check()));
    ::testing::Test::RecordProperty("steps", absl::StrCat(steps));
  }

  Journal journal;

 private:
  struct Replica {
    std::string name;
    std::vector<std::unique_ptr<ChildProcess>> ranks;
  };

  Environment EnvironmentOf(const std::string& replica, int rank) const {
    const bool global = mode_.global_batches > 0;
    return {{"LIGHTSHIP_ADDRESS", address_},
            {"LIGHTSHIP_REPLICA", replica},
            {"LIGHTSHIP_RANK", std::to_string(rank)},
            {"LIGHTSHIP_RANKS_PER_REPLICA", std::to_string(mode_.ranks)},
            {global ? "LIGHTSHIP_GLOBAL_BATCHES" : "LIGHTSHIP_BATCHES_PER_REPLICA",
             std::to_string(global ? mode_.global_batches : 2)},
            {"LIGHTSHIP_HEAL", mode_.heal},
            {"LIGHTSHIP_HEARTBEAT_TIMEOUT", "2min"}};
  }

  std::string address_;
  Mode mode_;
  std::vector<Replica> replicas_;  // Indexed by seed.
  std::vector<size_t> alive_;
};

class RandomKills : public ::testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, RandomKills,
                         ::testing::Values(Mode{"GlobalBlocking", 7, "blocking"},
                                           Mode{"GlobalOverlapped", 7, "overlapped"},
                                           Mode{"PerReplicaBlocking", 0, "blocking"},
                                           Mode{"PerReplicaOverlapped", 0, "overlapped"},
                                           Mode{"ShardedGlobal", 5, "overlapped", 2, 20},
                                           Mode{"ShardedPerReplica", 0, "blocking", 2, 20}),
                         [](const auto& mode) { return mode.param.name; });

TEST_P(RandomKills, LeaveTheWeightsOfOneProcessAndNoSurvivorRepeatsABatch) {
  const LocalLighthouse lighthouse({.log_events = false});
  Fleet fleet(lighthouse.address(), GetParam());
  std::mt19937 random(GetParam().name.size() + GTEST_FLAG_GET(random_seed));
  for (int kills = 0; kills < GetParam().kills;) {
    // One holder is spared. One or two others die close together, in training or while joining.
    const std::vector<size_t> holders = fleet.AwaitCommit(2);
    const size_t spared = holders[random() % holders.size()];
    const int burst = std::min<int>(random() % 3 == 0 ? 2 : 1, GetParam().kills - kills);
    for (int i = 0; i < burst; ++i, ++kills) {
      std::vector<size_t> others = fleet.alive();
      std::erase(others, spared);
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 4000));
      fleet.Kill(others[random() % others.size()]);
    }
    for (int i = 0; i < burst; ++i) fleet.Join();
    if (random() % 2 == 0) fleet.AwaitAll();
  }
  // The kills must have hit steps, for the test to show anything.
  const int saved =
      fleet.journal.Count(GetParam().global_batches > 0 ? Kind::kRefused : Kind::kRetried);
  EXPECT_GE(saved, GetParam().kills / 5);
  RecordProperty("commits_interrupted", saved);
  fleet.Check();
}

class LighthouseKills : public ::testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, LighthouseKills,
                         ::testing::Values(Mode{"Global", 7, "blocking"},
                                           Mode{"PerReplica", 0, "overlapped"}),
                         [](const auto& mode) { return mode.param.name; });

TEST_P(LighthouseKills, NeitherLoseNorRepeatABatch) {
  const TempDir store;
  LighthouseProcess lighthouse("file:" + store.path());
  lighthouse.Start();
  Fleet fleet(lighthouse.address(), GetParam());
  const auto restart = [&] {
    lighthouse.Kill();
    lighthouse.Start();
    fleet.AwaitAll();
  };
  // A new lighthouse can end the epoch that it found only by aborting a step, even for a join.
  restart();
  fleet.Join();
  fleet.AwaitAll();
  fleet.Kill(fleet.alive().front());
  fleet.AwaitAll();
  restart();
  fleet.Kill(fleet.alive().front());
  fleet.Check();
}

}  // namespace
}  // namespace lightship::test
