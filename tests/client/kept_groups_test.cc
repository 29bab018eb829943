// Groups that go on from one epoch to the next with the connections that they have.

#include <algorithm>
#include <filesystem>
#include <future>
#include <set>
#include <string>
#include <vector>

#include "tests/client/fixture.h"

namespace lightship::test {
namespace {

using KeptGroups = WithLighthouse;

// This process's sockets, each by a name that no later one gets.
std::set<std::string> OpenSockets() {
  std::set<std::string> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    const std::string target = std::filesystem::read_symlink(entry, closed);
    if (target.starts_with("socket:")) sockets.insert(target);
  }
  return sockets;
}

float Reduced(ProcessGroup& group, float value, ReduceOp op = ReduceOp::kSum) {
  Require(group.Allreduce(Tensor(&value, 1), op).Wait());
  return value;
}

TEST_F(KeptGroups, TheGroupInsideAReplicaMakesNoConnectionInALaterEpoch) {
  Team team(1, With({.ranks_per_replica = 3}));
  const auto refuse_a_step = [](Manager& manager, int) {
    Begin(manager);
    EXPECT_EQ(Reduced(manager.replica_group(), 1), 3);
    manager.ReportError("to end the epoch");
    EXPECT_FALSE(Require(manager.ShouldCommit()));
  };
  team.Run(refuse_a_step);
  const std::set<std::string> before = OpenSockets();
  team.Run(refuse_a_step);
  EXPECT_EQ(team.at(0).epoch(), 2);
  EXPECT_THAT(OpenSockets(), testing::IsSubsetOf(before));
}

TEST_F(KeptGroups, AGroupThatHasFailedIsMadeAfresh) {
  Team team(1, With({.ranks_per_replica = 2}));
  team.Run([](Manager& manager, int) {
    Begin(manager);
    EXPECT_EQ(Reduced(manager.replica_group(), 1), 2);
    std::vector<float> values(1 + manager.rank());
    EXPECT_FALSE(manager.replica_group().Allreduce(Tensor(values)).Wait().ok());
    EXPECT_FALSE(Require(manager.ShouldCommit()));
    Begin(manager);
    EXPECT_EQ(Reduced(manager.replica_group(), 1), 2);
    Commit(manager);
  });
}

TEST_F(KeptGroups, TheLaneOfAnOverlappedHealGoesOnWithTheJoinerAsAContributor) {
  const auto first = Connect({.replica = "a", .heal = HealMode::kOverlapped});
  RunSteps(*first, 1);
  const auto joiner = Connect({.replica = "b", .heal = HealMode::kOverlapped});
  // Runs steps up to one that both are in, and returns the average in that.
  const auto average_of_both = [](Manager& manager, float value) {
    for (;;) {
      Begin(manager);
      const bool both = manager.process_group().size() == 2;
      const float average = Reduced(manager.process_group(), value, ReduceOp::kAverage);
      Commit(manager);
      if (both) return average;
    }
  };
  const auto expect_average = [&](float expected) {
    auto of_joiner = std::async(std::launch::async, [&] { return average_of_both(*joiner, 6); });
    EXPECT_EQ(average_of_both(*first, 2), expected);
    EXPECT_EQ(of_joiner.get(), expected);
  };
  expect_average(2);
  const int64_t epoch = first->epoch();
  const std::set<std::string> before = OpenSockets();
  expect_average(4);
  EXPECT_EQ(first->epoch(), epoch + 1);
  EXPECT_THAT(OpenSockets(), testing::IsSubsetOf(before));
}

// Two addresses stand for two machines. The first try of a second connection comes at any rate.
TEST_F(KeptGroups, ALaneBetweenMachinesTriesMoreConnectionsInALaterEpoch) {
  const auto at = [&](const std::string& host) {
    return Connect(
        {.replica = host, .heal = HealMode::kOverlapped, .advertise = host, .encrypt = true});
  };
  const auto step = [](Manager* manager) {
    std::vector<float> values(1 << 20, 1);
    Begin(*manager);
    const int contributors = manager->num_participants();
    Require(manager->Allreduce(Tensor(values)).Wait());
    Commit(*manager);
    EXPECT_EQ(std::ranges::count(values, contributors), values.size());
    return contributors;
  };
  const auto first = at("127.0.0.2");
  RunSteps(*first, 1);
  const auto second = at("127.0.0.3");
  const auto step_together = [&] {
    auto other = std::async(std::launch::async, [&] {
      while (step(second.get()) < 2) {
      }
    });
    while (step(first.get()) < 2) {
    }
    other.get();
  };
  step_together();
  const std::set<std::string> before = OpenSockets();
  Await("a further connection", [&] {
    step_together();
    return !std::ranges::includes(before, OpenSockets());
  });
  for (int more = 0; more < 3; ++more) step_together();
}

}  // namespace
}  // namespace lightship::test
