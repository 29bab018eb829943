// Stories of cordons, of operators' drains, and of what a new leader knows of the past.

#include "lib/protocol/lighthouse/orders.h"

#include "lib/protocol/common/formats.h"
#include "lib/protocol/lighthouse/job_log.h"
#include "lib/protocol/lighthouse/recent_events.h"
#include "lightship/v1/status.pb.h"
#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// Rank r of replica x is on the node "x-r".
class WithStandby : public Story {
 protected:
  using Role = protocol::ReplicaStatus::Role;

  WithStandby() {
    cluster_.StartLighthouse(0);
    RunUntilSaid("leading, in term 1");
    cluster_.StartLighthouse(1);
    RunUntilSaid("standing by");
  }

  void Cordon(const std::string& node, bool cordoned = true, size_t seat = 0) {
    RunUntil([&] { return !lighthouse(seat).SetCordon(node, cordoned).unstored(); }, "the store");
  }

  void FailOver() {
    lighthouse(0).Kill();
    RunUntilSaid("leading, in term 2");
  }

  protocol::JobStatus status(size_t seat = 0) { return lighthouse(seat).core().Status().at(0); }
  v1::JobRecord record() {
    return protocol::DecodeJobRecord(cluster_.store().Peek(job_key())).value();
  }
};

using Cordons = WithStandby;

TEST_F(Cordons, AMemberStaysAndANewcomerWithAnyRankThereWaitsUntilItIsLifted) {
  settings().set_ranks_per_replica(2);
  Train({"a", "b"});
  Cordon("B-0");
  Cordon("c-1");
  Start({"c"});
  Run(10s);
  EXPECT_EQ(role("c"), Role::kWaiting);
  EXPECT_THAT(Transcript(), Not(HasSubstr("epoch")));
  Start({"d"});
  trainer("a").quirks().vetoes = 1;
  RunUntilCommitBy({"a", "b", "d"});
  EXPECT_EQ(role("c"), Role::kWaiting);
  EXPECT_TRUE(status().replicas.at(2).cordoned);
  Cordon("c-1", false);
  RunUntilCommitBy({"a", "b", "c", "d"});
}

TEST_F(Cordons, ARestartOfAMemberIsANewcomerEvenIfMinReplicasNeedsIt) {
  settings().set_min_replicas(2);
  Train({"a", "b"});
  Cordon("b-0");
  Kill("b");
  Start({"b"});
  RunUntilSaid("(have 1, need 2: min_replicas); a cordon keeps out b");
  Start({"c"});
  RunUntilCommitBy({"a", "c"});
  EXPECT_EQ(role("b"), Role::kWaiting);
}

TEST_F(Cordons, AJobDoesNotStartOnOne) {
  Cordon("a-0");
  Start({"a"});
  RunUntilSaid("a cordon keeps out a");
  EXPECT_EQ(status().epoch, 0);
}

TEST_F(Cordons, OneThatComesWhileAJoinIsPreparedStillHolds) {
  spec().compute = 2s;
  Train({"a"});
  Start({"b"});
  RunUntil([&] { return record().has_prepared(); }, "a prepared change");
  lighthouse().SetCordon("b-0", true);
  Run(20s);
  EXPECT_EQ(role("b"), Role::kWaiting);
  RunUntilCommitBy({"a"});
}

TEST_F(Cordons, HoldersThatAnOutageHasDroppedComeBackWithTheirState) {
  Train({"a", "b"});
  Cordon("a-0");
  Cordon("b-0");
  world_.Cut(machine("a") | machine("b"), ~Machines{0}, 10s);
  Run(10s);
  RunUntilCommitBy({"a", "b"});
  EXPECT_THAT(Transcript(), AllOf(HasSubstr("was silent"), Not(HasSubstr("ROLLBACK"))));
}

TEST_F(Cordons, LiveStateOnOneOutlastsAWipeAndSoDoesTheCordon) {
  Train({"a"});
  Cordon("a-0");
  Cordon("b-0");
  Start({"b"});
  Run(5s);
  const uint64_t reached = step("a");
  lighthouse(0).Kill();
  cluster_.store().Wipe();
  RunUntilCommitBy({"a"});
  Run(5s);
  EXPECT_GT(step("a"), reached);
  EXPECT_EQ(step("b"), 0);
}

TEST_F(Cordons, AReplicaThatHasFallenBehindStaysOutUnlessItHasTheBestStateLeft) {
  Train({"a", "b"});
  Cordon("b-0");
  world_.Cut(machine("b"), ~Machines{0}, 5s);
  Run(15s);
  EXPECT_EQ(role("b"), Role::kWaiting);
  Kill("a");
  RunUntilSaid("as held by b");
  RunUntilCommitBy({"b"});
}

TEST_F(Cordons, TheLastHolderDoesNotHandItsStateToACordonedNode) {
  Train({"a"});
  Cordon("b-0");
  Start({"b"});
  Run(1s);
  EXPECT_THAT(lighthouse().Drain("a"), HasSubstr("only a has the state"));
  EXPECT_LT(RunUntilExit({"a"}), 1s);
  EXPECT_EQ(step("b"), 0);
}

TEST_F(Cordons, ItDoesHandItToAnotherNode) {
  Train({"a"});
  Cordon("a-0");
  job_.Start("b").ranks[0]->quirks().setup = 2s;
  Run(100ms);
  EXPECT_EQ(lighthouse().Drain("a"), "");
  RunUntilCommitBy({"b"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
}

TEST_F(Cordons, TheyLastThroughAFailoverAndSoDoesLiftingOne) {
  Train({"a"});
  Cordon("b-0");
  Cordon("c-0");
  Cordon("c-0", false);
  FailOver();
  EXPECT_THAT(lighthouse(1).core().cordoned_nodes(), ElementsAre("b-0"));
  Start({"b", "c"});
  RunUntilCommitBy({"a", "c"});
  Run(5s);
  EXPECT_EQ(step("b"), 0);
}

TEST_F(Cordons, OneIsNotConfirmedWhileTheStoreIsDownOrByAStandby) {
  EXPECT_TRUE(lighthouse(1).SetCordon("a-0", true).has_redirect());
  TakeStoreDown(5s);
  EXPECT_TRUE(lighthouse().SetCordon("b-0", true).changed());
  Run(4s);
  EXPECT_TRUE(lighthouse().SetCordon("b-0", true).unstored());
  Cordon("b-0");
  FailOver();
  EXPECT_THAT(lighthouse(1).core().cordoned_nodes(), ElementsAre("b-0"));
}

TEST_F(Cordons, AStandbyKeepsThemWhileALeaderOfTheFirstReleaseWritesNone) {
  Cordon("b-0");
  Run(5s);
  lighthouse(0).Kill();
  auto old = protocol::DecodeLeaderRecord(cluster_.store().Peek(protocol::kLeaderKey)).value();
  old.clear_orders();
  cluster_.store().Poke(protocol::kLeaderKey, protocol::Encode(old));
  RunUntilSaid("leading, in term 2");
  EXPECT_THAT(lighthouse(1).core().cordoned_nodes(), ElementsAre("b-0"));
}

using OperatorsDrain = WithStandby;

TEST_F(OperatorsDrain, IsGrantedByTheNextLeaderAndSparesTheRestart) {
  settings().set_ranks_per_replica(2);
  settings().set_straggler_timeout_ms(60'000);
  Train({"a", "b"});
  trainer("a").quirks().hang = 10s;
  Run(1s);
  lighthouse().Drain("b");
  Run(500ms);
  ASSERT_TRUE(trainer("b").alive());
  FailOver();
  RunUntilExit({"b"});
  EXPECT_EQ(trainer("b", 1).fate(), Fate::kDrained);
  Start({"b"});
  RunUntilCommitBy({"a", "b"});
}

TEST_F(OperatorsDrain, OfAReplicaThatIsStillSettingUpLastsToo) {
  Train({"a"});
  job_.Start("b").ranks[0]->quirks().setup = 10s;
  Run(1s);
  lighthouse().Drain("b");
  Run(500ms);
  FailOver();
  RunUntilExit({"b"});
  EXPECT_EQ(trainer("b").fate(), Fate::kDrained);
}

TEST_F(OperatorsDrain, OfTheLastHolderWaitsForASuccessorThatFindsTheNextLeaderLate) {
  settings().set_heartbeat_timeout_ms(10'000);
  settings().set_straggler_timeout_ms(120'000);
  Train({"a"});
  job_.Start("b").ranks[0]->quirks().setup = 20s;
  Run(1s);
  EXPECT_EQ(lighthouse().Drain("a"), "");
  Run(500ms);
  world_.Cut(machine("b"), ~Machines{0}, 7s);
  FailOver();
  RunUntilCommitBy({"b"});
  EXPECT_THAT(Transcript(), Not(HasSubstr("ROLLBACK")));
}

TEST(Orders, AreBounded) {
  using protocol::Orders;
  for (const size_t length : {5, 300}) {
    Orders orders;
    const auto name = [&](size_t i) {
      return absl::StrCat(std::string(length - 5, 'n'), 10000 + i);
    };
    const size_t fit = std::min(Orders::kMostCordons, Orders::kMostCordonBytes / length);
    for (size_t i = 0; i < fit; ++i) ASSERT_OK(orders.SetCordon(name(i), true));
    EXPECT_THAT(orders.SetCordon(name(fit), true),
                test::Fails(absl::StatusCode::kResourceExhausted, "uncordon"));
    ASSERT_OK(orders.SetCordon(name(0), false));
    EXPECT_OK(orders.SetCordon(name(fit), true));
  }
  Orders orders;
  for (uint64_t i = 0; i <= Orders::kMostDrains; ++i) orders.AddDrain(i, Time() + i * 1s);
  EXPECT_FALSE(orders.drains(0));
  EXPECT_TRUE(orders.ForgetOldDrains(Time() + Orders::kDrainLife + 1s));
  EXPECT_FALSE(orders.drains(1));
  EXPECT_TRUE(orders.drains(2));
}

class StoredEvents : public WithStandby {
 protected:
  // Fails over, and returns the texts of the events that the new leader has found.
  std::string Recalled() {
    std::string texts;
    const auto others = cluster_.on_event;
    cluster_.on_event = [&](const protocol::Event& event) {
      if (v1::Event old; event.kind == protocol::Event::Kind::kRecalled) {
        EXPECT_TRUE(old.ParseFromString(event.encoded));
        texts += old.text() + "\n";
      }
      others(event);
    };
    FailOver();
    RunUntilCommitBy({"a"});
    cluster_.on_event = others;
    return texts;
  }
};

TEST_F(StoredEvents, RideOnTheWritesOfAChange) {
  Train({"a", "b"});
  Kill("b");
  RunUntilSaid("with a\n");
  const std::string last = Transcript();
  ASSERT_THAT(last, HasSubstr("b/0 died or left"));
  EXPECT_THAT(Recalled(), AllOf(testing::StartsWith("a asks to join\n"), testing::EndsWith(last)));
}

TEST_F(StoredEvents, OneThatNoWriteFollowsGetsOneAndStepsGetNone) {
  settings().set_max_replicas(1);
  Train({"a"});
  Run(1min);
  const uint64_t revision = record().revision();
  Start({"spare"});
  Run(2min);
  EXPECT_EQ(record().revision(), revision + 1);
  EXPECT_THAT(Recalled(), HasSubstr("spare asks to join"));
}

TEST_F(StoredEvents, OnlyTheLatestAreKept) {
  Train({"a"});
  for (int i = 0; i < 60; ++i) {
    trainer("a").quirks().vetoes = 1;
    RunUntilSaid("starts at step");
    RunUntilCommitBy({"a"});
  }
  EXPECT_EQ(record().events_size(), protocol::RecentEvents::kMostEvents);
  EXPECT_THAT(Recalled(), AllOf(Not(HasSubstr("epoch 2 ")), HasSubstr("epoch 61 ")));
}

TEST(JobLog, DatesEachWriteAndWantsOneEveryHourSoThatTheJobDoesNotLookAbandoned) {
  protocol::LeaderContext leader{
      .config = {.random = [] { return 1; }, .unix_ms = [] { return 7; }}, .term = 1};
  protocol::JobLog log({"job"}, leader);
  const v1::Settings settings = DefaultSettings();
  log.OnReply(protocol::Versioned(), &settings);
  log.OnReply(protocol::Versioned{.version = "1"}, &settings);
  const std::string written = leader.effects.store_requests.back().value.value_or("");
  EXPECT_EQ(protocol::DecodeJobRecord(written).value().written_unix_ms(), 7);
  leader.now += 59min;
  EXPECT_FALSE(log.stale());
  leader.now += 1min;
  EXPECT_TRUE(log.stale());
}

TEST(RecentEvents, TakeOnlyTheRoomThatIsLeft) {
  protocol::RecentEvents events;
  for (uint64_t key = 1; key <= 200; ++key)
    events.Add({.text = std::string(5000, 'x'), .key = key}, 0);
  for (const size_t room : {size_t{0}, size_t{2000}, SIZE_MAX}) {
    v1::JobRecord record;
    events.CopyTo(record, room);
    const size_t most = std::min(room, protocol::RecentEvents::kMostBytes);
    EXPECT_LE(record.ByteSizeLong(), most);
    EXPECT_GE(record.ByteSizeLong() + 700, most);
  }
}

}  // namespace
}  // namespace lightship::sim
