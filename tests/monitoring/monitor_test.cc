// Costs, bounds and diagnoses that need an exact clock or a fault that is hard to cause.
#include "server/monitor/monitor.h"

#include <gmock/gmock.h>

#include <future>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/event_proto.h"
#include "lib/protocol/lighthouse/diagnosis.h"
#include "server/monitor/lighthouse_metrics.h"

namespace lightship::monitor {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::Not;
using Kind = protocol::Event::Kind;

// One job, whose steps take 100 ms.
class HistoryTest : public testing::Test {
 protected:
  HistoryTest() { Commit(100ms, 10); }

  void Commit(Duration gap, int times = 1) {
    for (int i = 0; i < times; ++i) {
      now_ += gap;
      ++job_.step;
      Tell({.kind = Kind::kCommitted});
    }
  }

  void Tell(protocol::Event event) {
    event.job = job_.id;
    event.epoch = job_.epoch;
    event.step = job_.step;
    history_.OnEvent(event, now_, absl::UnixEpoch());
  }

  v1::JobStatus Look() {
    history_.OnSnapshot({.term = 1, .jobs = {job_}}, now_);
    return history_.Status({}, {}).value().jobs(0);
  }

  v1::Event LastEvent() { return *history_.Events({}, {}).value().events().rbegin(); }

  History history_{1};
  Time now_ = Time() + 1h;
  protocol::JobStatus job_ = {.id = {"llm"}, .epoch = 1};
};

TEST_F(HistoryTest, AnAbortCostsItsPauseLessAStep) {
  Tell({.kind = Kind::kAborted, .cause = v1::Cause::KIND_LOST});
  EXPECT_TRUE(LastEvent().pending());
  ++job_.epoch;
  Commit(400ms);
  Commit(100ms, 2);
  EXPECT_FALSE(LastEvent().pending());
  EXPECT_DOUBLE_EQ(LastEvent().cost_seconds(), 0.3);
  EXPECT_DOUBLE_EQ(Look().goodput(), 1.2 / 1.5);
  EXPECT_THAT(LighthouseMetrics(history_, {}), HasSubstr("run_id=\"\",cause=\"lost\"} 0.3\n"));
}

TEST_F(HistoryTest, AMetricKeepsItsLatestValueUntilNewerNamesCrowdItOut) {
  const std::string odd =
      "recorded{training_job=\"llm\",run_id=\"\",name=\"val \\\"ü\\\"\\n\"} 0.5\n";
  Tell({.kind = Kind::kCommitted, .metrics = {{"loss", 2}, {"val \"ü\"\n", 0.5}}});
  Tell({.kind = Kind::kCommitted, .metrics = {{"loss", 1}}});
  Look();
  EXPECT_THAT(LighthouseMetrics(history_, {}), HasSubstr("name=\"loss\"} 1\n"));
  EXPECT_THAT(LighthouseMetrics(history_, {}), HasSubstr(odd));
  for (int i = 0; i < 100; ++i) {
    Tell({.kind = Kind::kCommitted, .metrics = {{"loss", 1}, {absl::StrCat("sample ", i), 1}}});
  }
  EXPECT_EQ(history_.Find(job_.id)->recorded().size(), 32);
  EXPECT_THAT(LighthouseMetrics(history_, {}), HasSubstr("name=\"loss\"} 1\n"));
  EXPECT_THAT(LighthouseMetrics(history_, {}), Not(HasSubstr(odd)));
}

TEST_F(HistoryTest, ARecalledEventIsListedOnceUnderItsRecordsJobAndIsNotCounted) {
  Tell({.kind = Kind::kLost, .replica = "b", .key = 1});
  v1::Event stored = LastEvent();
  stored.set_job("another");
  for (const uint64_t key : {1, 2, 2}) {
    stored.set_key(key);
    Tell({.kind = Kind::kRecalled, .encoded = stored.SerializeAsString()});
  }
  Tell({.kind = Kind::kRecalled, .encoded = "\xff"});
  Look();
  EXPECT_EQ(history_.Events({}, {}).value().events_size(), 2);
  EXPECT_EQ(LastEvent().key(), 2);
  EXPECT_EQ(LastEvent().job(), "llm");
  EXPECT_FALSE(LastEvent().pending());
  EXPECT_EQ(history_.Find(job_.id)->totals().losses, 1);
}

TEST_F(HistoryTest, AHealThatWasStoredBeforeItsBytesWereFinalIsRecalledWithThoseSoFar) {
  const protocol::Event heal = {
      .kind = Kind::kHealed, .replica = "b", .elapsed = 2s, .bytes = 32, .key = 1};
  Tell({.kind = Kind::kRecalled,
        .encoded = protocol::ToProto(heal, absl::UnixEpoch()).SerializeAsString()});
  Look();
  EXPECT_EQ(LastEvent().heal().bytes(), 32);
  EXPECT_DOUBLE_EQ(LastEvent().heal().bytes_per_second(), 16);
}

TEST_F(HistoryTest, ALossIsChargedEvenIfTheVictimHadVoted) {
  Tell({.kind = Kind::kLost, .replica = "b"});
  Commit(100ms);
  ++job_.epoch;
  Commit(350ms);
  EXPECT_DOUBLE_EQ(LastEvent().cost_seconds(), 0.25);
}

TEST_F(HistoryTest, ALinkThatADeathBrokeCountsAsTheDeath) {
  for (const bool death : {true, false, true}) {
    Tell({.kind = Kind::kAborted, .cause = v1::Cause::KIND_LINK});
    if (death) Tell({.kind = Kind::kLost, .replica = "b"});
    ++job_.epoch;
    Tell({.kind = Kind::kFormed});
    Commit(100ms);
  }
  Look();
  EXPECT_EQ(history_.Find(job_.id)->totals().aborts.at("lost"), 2);
  EXPECT_EQ(history_.Find(job_.id)->totals().aborts.at("link"), 1);
}

TEST_F(HistoryTest, ASparesDeathCostsNothing) {
  Tell({.kind = Kind::kLost, .replica = "spare"});
  Commit(110ms, 20);
  EXPECT_FALSE(LastEvent().pending());
  EXPECT_EQ(LastEvent().cost_seconds(), 0);
  EXPECT_EQ(Look().goodput(), 1);
}

TEST_F(HistoryTest, ARollbackCostsItsStepsToo) {
  job_.step -= 4;
  ++job_.epoch;
  Tell({.kind = Kind::kRolledBack});
  Commit(1100ms);
  EXPECT_NEAR(LastEvent().cost_seconds(), 1.4, 1e-6);
  EXPECT_NEAR(Look().lost_seconds(), 1.4, 1e-6);
}

TEST_F(HistoryTest, AFailoverCountsFromTheOldLeadersLastSign) {
  history_.OnSnapshot({}, now_);
  history_.OnEvent({.kind = Kind::kLeading, .elapsed = 2s}, now_, absl::UnixEpoch());
  now_ += 300ms;
  Tell({.kind = Kind::kInherited});
  Commit(200ms);
  EXPECT_DOUBLE_EQ(LastEvent().cost_seconds(), 2.5);
}

TEST_F(HistoryTest, ALongStepIsAStallOnlyIfItIsUnusual) {
  job_.diagnosis = "every replica is computing";
  now_ += 30s;
  EXPECT_EQ(Look().cause(), job_.diagnosis);
  EXPECT_DOUBLE_EQ(Look().lost_seconds(), 29.9);
  Commit(60s, 20);
  now_ += 90s;
  EXPECT_EQ(Look().state(), v1::JobStatus::STATE_TRAINING);
  EXPECT_EQ(Look().cause(), "");
}

TEST_F(HistoryTest, AFailedJobLosesAllTheTimeUntilItsNextRunCommits) {
  Tell({.kind = Kind::kAborted, .cause = v1::Cause::KIND_VETO});
  now_ += 900ms;
  Tell({.kind = Kind::kFailed});
  job_.failed = true;
  EXPECT_DOUBLE_EQ(Look().goodput(), 0.5);
  EXPECT_DOUBLE_EQ(history_.Events({}, {})->events(0).cost_seconds(), 0.9);
  now_ += 1800ms;
  EXPECT_DOUBLE_EQ(Look().goodput(), 0.25);
  EXPECT_DOUBLE_EQ(Look().lost_seconds(), 2.7);

  job_.failed = false;
  ++job_.epoch;
  Commit(400ms);
  EXPECT_DOUBLE_EQ(Look().goodput(), 0.25);
}

TEST_F(HistoryTest, AJobThatStallsOrFailsBeforeItsFirstCommitHasNoGoodput) {
  job_ = {.id = {"other"}, .diagnosis = "waiting for 1 more replica"};
  EXPECT_EQ(Look().state(), v1::JobStatus::STATE_STARTING);
  now_ += 5s;
  EXPECT_EQ(Look().goodput(), 0);
  Tell({.kind = Kind::kFailed});
  job_.failed = true;
  EXPECT_EQ(Look().goodput(), 0);
}

TEST_F(HistoryTest, TheWaitForSlowReplicasIsTheirCostAndIsLost) {
  constexpr auto kRole = protocol::ReplicaStatus::Role::kContributing;
  job_.replicas = {{.name = "a", .role = kRole, .batches = 2, .batch_time = 50ms},
                   {.name = "b", .role = kRole, .batches = 2, .batch_time = 100ms, .slowdown = 2},
                   {.name = "c", .role = kRole, .batches = 2, .batch_time = 200ms, .slowdown = 4}};
  job_.wait_for_slow = 300ms;
  Tell({.kind = Kind::kSlow, .replica = "c"});
  EXPECT_FALSE(LastEvent().pending());
  EXPECT_THAT(Look().slow_replicas(), testing::ElementsAre("c", "b"));
  EXPECT_DOUBLE_EQ(Look().slow_cost(), 0.75);
  Commit(400ms, 5);
  EXPECT_DOUBLE_EQ(Look().lost_seconds(), 1.5);
  const std::string text = LighthouseMetrics(history_, {});
  EXPECT_THAT(text, HasSubstr(R"(slowdown_ratio{training_job="llm",run_id="",replica="c"} 4)"));
  EXPECT_THAT(text, Not(HasSubstr(R"(slowdown_ratio{training_job="llm",run_id="",replica="a"})")));
}

TEST_F(HistoryTest, MemoryLevelsOff) {
  job_.replicas = {{.name = "a"}};
  for (int i = 0; i < 12'000; ++i) {
    now_ += 3s;
    Tell({.kind = i % 2 == 0 ? Kind::kLost : Kind::kHealed,
          .replica = i % 3 ? "a" : absl::StrCat(i)});
    Tell({.kind = Kind::kCommitted, .metrics = {{absl::StrCat(i), 1}}});
    ++job_.epoch;
    Look();
  }
  Tell({.kind = Kind::kCommitted, .metrics = {{"loss", 1}}});
  v1::ListEventsRequest all;
  all.set_limit(1'000'000);
  EXPECT_EQ(history_.Events(all, {})->events_size(), EventHistory::kMostEvents);
  const JobHistory& job = *history_.Find(job_.id);
  EXPECT_EQ(job.role_spans().size(), 1);
  EXPECT_EQ(job.role_spans().at("a").size(), JobHistory::kMostSpans);
  EXPECT_EQ(job.series().buckets(2).size(), Series::kBuckets);
  EXPECT_EQ(job.series().names().size(), Series::kMostMetrics);
  EXPECT_EQ(job.series().names().back(), "loss");
}

TEST_F(HistoryTest, OnlyTheLatestVotersGetALabel) {
  for (int i = 1000; i < 2000; ++i) {
    job_.replicas.push_back({.name = absl::StrCat(i),
                             .role = protocol::ReplicaStatus::Role::kContributing,
                             .lateness = i * 1ms});
  }
  Look();
  const std::string text = LighthouseMetrics(history_, {});
  EXPECT_THAT(text, HasSubstr("replica=\"1984\"} 1.984"));
  EXPECT_THAT(text, Not(HasSubstr("replica=\"1983\"")));
}

// If the event loop's calls waited for the reader, this would hang.
TEST(MonitorTest, AReaderThatNeverLetsGoDoesNotHoldTheEventLoop) {
  constexpr int kCommits = 200'000;
  Monitor monitor;
  const protocol::JobId id = {"llm"};
  int snapshots = 0;
  monitor.Read([&](const History&) {
    std::async(std::launch::async, [&] {
      for (int i = 0; i < kCommits; ++i) {
        monitor.OnEvent({.kind = Kind::kCommitted, .job = id}, Time() + i * 1ms);
        monitor.OnTick(Time() + i * 1ms, [&] {
          ++snapshots;
          return Snapshot{.jobs = {{.id = id}}};
        });
      }
    }).wait();
  });
  // Nothing has piled up without bound meanwhile.
  EXPECT_LE(snapshots, 2);
  std::promise<void> caught_up;
  ASSERT_TRUE(monitor.Post([&] { caught_up.set_value(); }));
  caught_up.get_future().wait();
  EXPECT_THAT(monitor.Read([](const History& history) { return LighthouseMetrics(history, {}); }),
              Not(HasSubstr("lightship_monitor_dropped_total 0\n")));
}

TEST(DiagnosisTest, RanksThatShareAReportAreEachCountedAndEachInTheirOwnLane) {
  v1::Report computing;
  computing.set_epoch(4);
  v1::Report waiting = computing;
  waiting.mutable_lane()->set_issued(1);
  waiting.mutable_lane()->set_waiting_in(1);
  waiting.mutable_lane()->set_description("allreduce");
  const std::string a = "a";
  const std::string b = "b";
  EXPECT_EQ(protocol::DescribeHoldup(
                {{&a, 0, &waiting, 7}, {&b, 0, &waiting, 1}, {&b, 2, &computing, 5}}, 4, 0, 7, 41s),
            "b/2, like 5 more, has not reached collective 1 (allreduce) for 41 s");
}

TEST(DiagnosisTest, ACollectiveThatAllAreInPointsToTheNetwork) {
  v1::Report report;
  report.set_epoch(4);
  report.mutable_gradients()->set_settled(10);
  report.mutable_gradients()->set_issued(12);
  report.mutable_gradients()->set_waiting_in(12);
  report.mutable_gradients()->set_description("allreduce");
  const std::string a = "a";
  const std::string b = "b";
  EXPECT_EQ(protocol::DescribeHoldup({{&a, 0, &report}, {&b, 0, &report}}, 4, 0, 7, 41s),
            "a/0 has been in gradient collective 2 (allreduce) for 41 s although no rank is late; "
            "check the network between the replicas");
}

}  // namespace
}  // namespace lightship::monitor
