#include "lib/protocol/relay/relay.h"

#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"

namespace lightship::protocol {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class RelayTest : public ::testing::Test {
 protected:
  RelayTest() { relay_.OnStreamOpened("", now_); }

  void Hello(uint64_t id, const std::string& job = "j") {
    v1::Hello hello;
    hello.set_job(job);
    hello.set_rank(id);
    hello.mutable_settings()->set_ranks_per_replica(ranks_per_replica_);
    hello.mutable_settings()->set_min_replicas(2);
    hello.mutable_settings()->set_heartbeat_timeout_ms(heartbeat_timeout_ms_);
    relay_.OnHello(SessionId{id}, hello, now_);
  }

  // Leaves the rank in round 0 of epoch 1.
  void Enter(uint64_t id, const std::string& job = "j") {
    Hello(id, job);
    v1::Delivery welcome;
    welcome.add_channels(id);
    welcome.set_may_merge(may_merge_);
    welcome.mutable_message()->mutable_welcome();
    relay_.OnDelivery(welcome, now_);
    Report(id, [](v1::Report&) {});
    relay_.TakeUpstream();
    relay_.TakeDownstream();
  }

  void Report(uint64_t id, const std::function<void(v1::Report&)>& fill) {
    v1::Report report;
    report.set_epoch(1);
    fill(report);
    relay_.OnReport(SessionId{id}, report, now_);
  }

  void Vote(uint64_t id, bool yes) {
    Report(id, [&](v1::Report& report) { report.mutable_vote()->set_yes(yes); });
  }

  void Pass(Duration time) {
    for (const Time end = now_ + time; now_ < end;) relay_.Tick(now_ += Relay::kTick);
  }

  std::vector<std::string> Sent() {
    std::vector<std::string> sent;
    for (const v1::RankMessage& message : relay_.TakeUpstream().messages) {
      const char* kind = message.has_hello()    ? "hello "
                         : message.has_report() ? "report "
                                                : "gone ";
      sent.push_back(absl::StrCat(kind, message.channel()));
      for (const uint64_t more : message.more_channels()) absl::StrAppend(&sent.back(), "+", more);
    }
    return sent;
  }

  uint32_t ranks_per_replica_ = 8;
  uint64_t heartbeat_timeout_ms_ = 2000;
  bool may_merge_ = false;
  Time now_;
  Relay relay_{"node", now_};
};

TEST_F(RelayTest, AJobsYesVotesGoUpTogetherAndWaitForNoOtherJob) {
  Enter(1);
  Enter(2);
  Enter(3, "other");
  Vote(1, true);
  EXPECT_THAT(Sent(), IsEmpty());
  Vote(2, true);
  EXPECT_THAT(Sent(), ElementsAre("report 1", "report 2"));
}

TEST_F(RelayTest, ANoAndADeathGoUpAtOnceAndALoneYesAtTheNextTick) {
  for (const uint64_t id : {1, 2, 3}) Enter(id);
  Vote(1, true);
  Pass(Relay::kTick);
  EXPECT_THAT(Sent(), ElementsAre("report 1"));
  Vote(2, false);
  EXPECT_THAT(Sent(), ElementsAre("report 2"));
  relay_.OnClose(SessionId{3}, /*rank_gone=*/true, now_);
  EXPECT_THAT(Sent(), ElementsAre("gone 3"));
}

TEST_F(RelayTest, ReportsThatDifferOnlyInTheRanksOwnFiguresGoUpAsOne) {
  may_merge_ = true;
  for (const uint64_t id : {1, 2, 3}) Enter(id);
  for (const uint64_t id : {3, 2, 1}) {
    Report(id, [&](v1::Report& report) {
      report.mutable_vote()->set_yes(true);
      report.mutable_vote()->set_compute_us(10 * id);
      report.mutable_vote()->add_metrics()->set_value(static_cast<double>(id));
      report.set_heal_bytes(id);
      report.mutable_lane()->set_digest(id == 2 ? 7 : 8);
    });
  }
  const std::vector<v1::RankMessage> sent = relay_.TakeUpstream().messages;
  ASSERT_THAT(sent, SizeIs(2));
  EXPECT_THAT(sent[0].more_channels(), ElementsAre(3));
  EXPECT_THAT(sent[0].report().figures().compute_us(), ElementsAre(10, 30));
  EXPECT_THAT(sent[0].report().figures().metric_values(), ElementsAre(1, 3));
  EXPECT_EQ(sent[1].report().lane().digest(), 7);
}

TEST_F(RelayTest, NothingIsMergedForANextLighthouseThatDoesNotOfferIt) {
  may_merge_ = true;
  Enter(1);
  relay_.OnStreamClosed("it broke", now_);
  relay_.OnStreamOpened("", now_);
  may_merge_ = false;
  for (const uint64_t id : {2, 3}) Enter(id);
  for (const uint64_t id : {2, 3}) Vote(id, true);
  EXPECT_THAT(Sent(), ElementsAre("report 2", "report 3"));
}

TEST_F(RelayTest, InALargeJobReportsWaitForTheirSiblingsButNotForLong) {
  ranks_per_replica_ = 1024;
  may_merge_ = true;
  for (const uint64_t id : {1, 2, 3}) Enter(id);
  Pass(Relay::kTick);
  Sent();
  const auto heartbeat = [](v1::Report& report) { report.set_heartbeat(true); };
  for (const uint64_t id : {1, 2, 3}) {
    Pass(2 * Relay::kTick);
    Report(id, heartbeat);
  }
  EXPECT_THAT(Sent(), ElementsAre("report 1+2+3"));
  Report(1, heartbeat);
  Pass(7 * Relay::kTick);
  EXPECT_THAT(Sent(), ElementsAre("report 1"));
  Vote(1, false);
  Vote(2, false);
  Pass(Relay::kTick);
  EXPECT_THAT(Sent(), ElementsAre("report 1+2"));
}

TEST_F(RelayTest, AJobThatAQuorumShowedToBeLargeStaysSoThroughAFailover) {
  Enter(1);
  v1::Delivery quorum;
  quorum.add_channels(1);
  quorum.mutable_message()->mutable_quorum()->mutable_plan()->set_members(200);
  relay_.OnDelivery(quorum, now_);
  relay_.OnStreamClosed("it broke", now_);
  relay_.OnStreamOpened("", now_);
  for (const uint64_t id : {2, 3}) Enter(id);
  Pass(Relay::kTick);
  Sent();
  Vote(2, false);
  EXPECT_THAT(Sent(), IsEmpty());
}

TEST_F(RelayTest, ALinkTestsResultOutlastsTheReportThatReplacesIt) {
  ranks_per_replica_ = 1024;
  for (const uint64_t id : {1, 2}) Enter(id);
  Pass(Relay::kTick);
  Sent();
  Report(1, [](v1::Report& report) { report.mutable_links()->set_test(5); });
  Report(1, [](v1::Report&) {});
  Pass(Relay::kTick);
  EXPECT_EQ(relay_.TakeUpstream().messages.at(0).report().links().test(), 5);
}

TEST_F(RelayTest, AVerdictForManyChannelsReachesEach) {
  Enter(1);
  Enter(2);
  v1::Delivery verdict;
  for (const uint64_t channel : {1, 2, 99}) verdict.add_channels(channel);
  verdict.mutable_message()->mutable_verdict()->set_commits(1);
  relay_.OnDelivery(verdict, now_);
  const Effects effects = relay_.TakeDownstream();
  ASSERT_THAT(effects.sends, SizeIs(1));
  EXPECT_THAT(effects.sends[0].to, ElementsAre(SessionId{1}, SessionId{2}));
}

TEST_F(RelayTest, NoReportReachesTheNextLeaderButAHelloDoes) {
  Enter(1);
  Enter(2);
  Vote(1, true);
  Hello(3);
  v1::Delivery redirect;
  redirect.add_channels(3);
  redirect.mutable_message()->mutable_redirect()->set_not_leader(true);
  redirect.mutable_message()->mutable_redirect()->set_address("leader:1");
  relay_.OnDelivery(redirect, now_);
  EXPECT_EQ(relay_.TakeUpstream().redirect, "leader:1");
  EXPECT_THAT(relay_.TakeDownstream().hangups, ElementsAre(SessionId{1}, SessionId{2}));

  relay_.OnStreamOpened("", now_);
  Vote(2, true);
  Pass(Relay::kTick);
  EXPECT_THAT(Sent(), ElementsAre("hello 3"));
}

TEST_F(RelayTest, ASilentLeaderIsLeftButNotForTheSidecarsOwnPause) {
  Enter(1);
  Report(1, [](v1::Report& report) { report.set_heartbeat(true); });
  Pass(Relay::kTick);
  relay_.Tick(now_ += std::chrono::minutes(1));
  EXPECT_FALSE(relay_.TakeUpstream().hang_up);
  Pass(std::chrono::seconds(2));
  EXPECT_TRUE(relay_.TakeUpstream().silent);
}

TEST_F(RelayTest, ARankIsToldWhyThereIsNoLighthouse) {
  relay_.OnStreamClosed("connection refused", now_);
  Hello(1);
  Pass(std::chrono::seconds(2));
  const Effects effects = relay_.TakeDownstream();
  ASSERT_THAT(effects.sends, SizeIs(1));
  EXPECT_THAT(effects.sends[0].message.redirect().reason(), HasSubstr("connection refused"));
}

// The leader takes seconds to hear the Hellos of a large job. It would count a rank as dead if the
// sidecar gave that up, and every sidecar that began again would add to its work.
TEST_F(RelayTest, ABusyLeaderHasAShareOfTheJobsTimeoutToAnswerAHello) {
  heartbeat_timeout_ms_ = 30'000;
  Hello(1);
  EXPECT_THAT(Sent(), ElementsAre("hello 1"));
  Pass(std::chrono::seconds(14));
  const UpstreamEffects waiting = relay_.TakeUpstream();
  EXPECT_THAT(waiting.messages, IsEmpty());
  EXPECT_FALSE(waiting.hang_up);

  Pass(std::chrono::seconds(2));
  EXPECT_TRUE(relay_.TakeUpstream().silent);
}

TEST_F(RelayTest, OnlyTheRanksOfALargeJobWaitLongForTheSidecarToConnect) {
  heartbeat_timeout_ms_ = 30'000;
  relay_.OnStreamClosed("no answer", now_);
  Hello(1, "small");
  ranks_per_replica_ = 1024;
  Hello(2, "large");
  Pass(std::chrono::seconds(20));
  EXPECT_THAT(relay_.TakeDownstream().hangups, ElementsAre(SessionId{1}));
  Pass(std::chrono::seconds(5));
  EXPECT_THAT(relay_.TakeDownstream().hangups, ElementsAre(SessionId{2}));
}

TEST_F(RelayTest, AFloodIsThinnedOutAndHoldsUpNobodyElse) {
  Enter(1);
  Enter(2, "other");
  for (int i = 0; i < 100000; ++i) Vote(1, false);
  EXPECT_LT(Sent().size(), 1000);
  Vote(2, true);
  EXPECT_THAT(Sent(), ElementsAre("report 2"));
}

TEST_F(RelayTest, ARankOnLoopbackIsToldWhereOtherMachinesCanReachIt) {
  relay_.OnStreamOpened("192.0.2.7", now_);
  v1::Hello hello;
  hello.set_may_relocate(true);
  relay_.OnHello(SessionId{1}, hello, now_);
  EXPECT_THAT(Sent(), IsEmpty());
  const Effects effects = relay_.TakeDownstream();
  ASSERT_THAT(effects.sends, SizeIs(1));
  EXPECT_EQ(effects.sends[0].message.redirect().relocate_to(), "192.0.2.7");
}

}  // namespace
}  // namespace lightship::protocol
