// Whether a rank's state is fit to save, once the job has ended for it.

#include <optional>
#include <thread>

#include "tests/client/fixture.h"

namespace lightship::test {
namespace {

using CommittedStep = WithLighthouse;

TEST_F(CommittedStep, IsUnknownOnlyWhileAnUpdateIsApplied) {
  const auto manager = Connect();
  RunSteps(*manager, 1);
  EXPECT_EQ(manager->committed_step(), std::nullopt);
  Begin(*manager);
  EXPECT_EQ(manager->committed_step(), 1);
  manager->ReportError("no");
  EXPECT_FALSE(Require(manager->ShouldCommit()));
  EXPECT_EQ(manager->committed_step(), 1);
  RunSteps(*manager, 1);
  EXPECT_FALSE(Require(manager->StartStep(/*until=*/2)));
  manager->Close();
  EXPECT_EQ(manager->committed_step(), 2);
}

TEST_F(CommittedStep, OutlastsAFinalError) {
  const auto manager = Connect({.replica = "a"});
  RunSteps(*manager, 3);
  const auto successor = Connect({.replica = "a"});
  Await("the final error", [&] { return !manager->process_group().Barrier().Wait().ok(); });
  EXPECT_THAT(manager->StartStep(), Fails(StatusCode::kAborted, ""));
  EXPECT_EQ(manager->committed_step(), 3);
}

TEST_F(CommittedStep, IsUnknownAfterAHealThatFailedHalfWay) {
  const auto connect = [&] {
    auto manager = Connect();
    manager->RegisterState(
        "state", [] { return State{}; },
        [](const State&) { return absl::DataLossError("cannot load it"); });
    return manager;
  };
  const auto donor = connect();
  RunSteps(*donor, 1);
  const auto joiner = connect();
  const std::jthread training([&] {
    while (donor->StartStep().value_or(false)) donor->ShouldCommit().IgnoreError();
  });
  EXPECT_THAT(joiner->StartStep(), Fails(StatusCode::kDataLoss, "cannot load it"));
  EXPECT_EQ(joiner->committed_step(), std::nullopt);
  donor->Close();
}

TEST_F(CommittedStep, OutlastsADrainWithNoLighthouseInWhichCollectivesFailWithoutBlame) {
  std::optional<LocalLighthouse> own(std::in_place);
  const auto manager = Require(Manager::Connect(
      Patient(own->address(), {.heartbeat_timeout = absl::Seconds(5), .drain_on_sigterm = false})));
  RunSteps(*manager, 2);
  Begin(*manager);
  own.reset();
  manager->RequestDrain();
  const auto barrier = [&] { return manager->process_group().Barrier().Wait(); };
  Await("the rank to leave", [&] { return !barrier().ok(); });
  EXPECT_THAT(barrier(), Fails(StatusCode::kAborted, "has drained"));
  EXPECT_FALSE(Require(manager->ShouldCommit()));
  EXPECT_FALSE(Require(manager->StartStep()));
  EXPECT_EQ(manager->outcome(), Outcome::kDrained);
  EXPECT_EQ(manager->committed_step(), 2);
}

// A loop that cannot take the norm of its gradients skips the update.
TEST_F(CommittedStep, IsUnknownIfTheReplicaWasRefusedACollectiveInItsUpdate) {
  Team team(1, With({.ranks_per_replica = 2}));
  team.Run([](Manager& manager, int) { RunSteps(manager, 1); });
  Manager& rank = team.at(0);
  EXPECT_FALSE(rank.replica_group().Broadcast(Tensor(), /*root=*/7).Wait().ok());
  EXPECT_FALSE(Require(rank.StartStep(/*until=*/1)));
  EXPECT_EQ(rank.committed_step(), std::nullopt);
}

}  // namespace
}  // namespace lightship::test
