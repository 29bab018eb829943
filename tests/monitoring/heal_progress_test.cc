// What an operator is told of heals, rolling members and hot spares. A real lighthouse hears from
// scripted ranks, so that every byte count and time is known.
#include <gmock/gmock.h>

#include <map>
#include <random>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/heal_text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/heal_meter.h"
#include "lib/protocol/lighthouse/lighthouse.h"
#include "server/cli/status_text.h"
#include "server/monitor/history.h"
#include "server/monitor/lighthouse_metrics.h"

namespace lightship::monitor {
namespace {

using namespace std::chrono_literals;
using protocol::Part;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

constexpr uint64_t kMB = 1'000'000;

class HealProgressTest : public testing::Test {
 protected:
  // A replica of one rank.
  struct Puppet {
    v1::Hello hello;
    protocol::SessionId session{};
    v1::Report report;
    v1::Quorum quorum;

    Part part() const { return protocol::PartOf(quorum.plan(), quorum.member().index()); }
    bool in_round() const { return quorum.has_plan() && !report.has_join(); }
  };

  HealProgressTest() {
    settings_.set_ranks_per_replica(1);
    settings_.set_min_replicas(1);
    settings_.set_batches_per_replica(1);
    settings_.set_heartbeat_timeout_ms(3'600'000);
    settings_.set_straggler_timeout_ms(3'600'000);
    settings_.set_max_retries(10);
    StartLighthouse();
  }

  // One that follows another takes over when the lease has run out.
  void StartLighthouse() {
    lighthouse_ = std::make_unique<protocol::Lighthouse>(
        protocol::LighthouseConfig{.random = std::ref(random_)}, now_);
    Pass(3s);
    for (auto& [name, puppet] : puppets_) Connect(puppet);
  }

  void Connect(Puppet& puppet) {
    puppet.session = protocol::SessionId{++sessions_};
    lighthouse_->OnHello(puppet.session, puppet.hello, now_);
    Settle();
  }

  // The replica wants a rolling heal, and would be a hot spare.
  void Add(const std::string& name, bool rolling = true) {
    Puppet& puppet = puppets_[name];
    puppet.hello.set_protocol_version(protocol::kProtocolVersion);
    puppet.hello.set_job("llm");
    puppet.hello.set_replica(name);
    puppet.hello.mutable_endpoint()->set_incarnation(sessions_ + 1);
    puppet.hello.mutable_endpoint()->set_address(name + ":1");
    *puppet.hello.mutable_settings() = settings_;
    *puppet.hello.mutable_capabilities() = protocol::OwnCapabilities();
    puppet.hello.mutable_capabilities()->add_offers(protocol::kChunksCapability);
    puppet.hello.set_rolling_heal(rolling);
    puppet.hello.set_hot_spare(true);
    puppet.report.mutable_join();
    Connect(puppet);
    Send(puppet);
  }

  // The replicas start a job together, and take some steps.
  void Train(const std::vector<std::string>& names) {
    for (const std::string& name : names) Add(name);
    Pass(1s);
    for (int i = 0; i < 5; ++i) Step();
  }

  // Adds a replica, and steps until an epoch has it.
  void Join(const std::string& name, bool rolling = true) {
    Add(name, rolling);
    for (int i = 0; i < 5 && !puppets_[name].in_round(); ++i) Step();
    ASSERT_TRUE(puppets_[name].in_round());
  }

  void Kill(const std::string& name) {
    lighthouse_->OnClose(puppets_.extract(name).mapped().session, /*rank_gone=*/true, now_);
    Settle();
  }

  // The replica's next report has received `bytes` more, and has `done` of 100 MB.
  void Fetch(const std::string& name, uint64_t bytes, uint64_t done) {
    v1::Report& report = puppets_[name].report;
    report.set_heal_bytes(report.heal_bytes() + bytes);
    report.mutable_heal()->set_done(done);
    report.mutable_heal()->set_total(100 * kMB);
  }

  // Time passes, and then every rank sends a heartbeat.
  void Pass(Duration length) {
    for (const Time end = now_ + length; now_ < end;) {
      lighthouse_->Tick(now_ += 20ms);
      Settle();
    }
    for (auto& [name, puppet] : puppets_) Send(puppet);
  }

  void Vote(Puppet& puppet) {
    if (puppet.part() == Part::kHealer) puppet.report.mutable_position()->set_damaged(false);
    puppet.report.mutable_vote()->set_yes(true);
    Send(puppet);
  }

  // All vote after 100 ms, but for those that have voted.
  void Step() {
    Pass(100ms);
    std::vector<Puppet*> voters;
    for (auto& [name, puppet] : puppets_) {
      if (puppet.in_round() && !puppet.report.has_vote()) voters.push_back(&puppet);
    }
    for (Puppet* voter : voters) Vote(*voter);
  }

  // Takes steps in each of which the replica receives 1 MB.
  void Roll(const std::string& name, int steps) {
    for (int i = 0; i < steps; ++i) {
      Fetch(name, kMB, puppets_[name].report.heal().done() + kMB);
      Step();
    }
  }

  // Ends the rolling, and runs up to the start of the last heal.
  void CatchUp(const std::string& name) {
    puppets_[name].report.set_caught_up(true);
    Step();
    ASSERT_EQ(puppets_[name].part(), Part::kHealer);
  }

  v1::GetStatusResponse Look() {
    history_.OnSnapshot({.term = 1, .jobs = lighthouse_->Status()}, now_);
    return history_.Status({}, {}).value();
  }
  v1::JobStatus Job() { return Look().jobs(0); }
  std::string Text() { return cli::StatusText(Look()); }
  std::string Metrics() {
    Look();
    return LighthouseMetrics(history_, {});
  }

  v1::Event HealOf(const std::string& name) {
    v1::Event found;
    const v1::ListEventsResponse response = history_.Events({}, {}).value();
    for (const v1::Event& event : response.events()) {
      if (event.has_heal() && event.replica() == name) found = event;
    }
    return found;
  }

  v1::Settings settings_;
  std::map<std::string, Puppet> puppets_;

 private:
  void Send(const Puppet& puppet) {
    lighthouse_->OnReport(puppet.session, puppet.report, now_);
    Settle();
  }

  // Carries out the lighthouse's effects until it has no more.
  void Settle() {
    for (bool busy = true; std::exchange(busy, false);) {
      const protocol::Effects effects = lighthouse_->TakeEffects();
      for (const protocol::Event& event : effects.events) {
        history_.OnEvent(event, now_, absl::UnixEpoch());
      }
      for (const protocol::Send& send : effects.sends) {
        for (auto& [name, puppet] : puppets_) {
          if (std::ranges::count(send.to, puppet.session) == 0 || !Hear(puppet, send.message)) {
            continue;
          }
          lighthouse_->OnReport(puppet.session, puppet.report, now_);
          busy = true;
        }
      }
      for (const protocol::StoreRequest& request : effects.store_requests) {
        protocol::Versioned& stored = store_[request.key];
        if (request.value) stored = {*request.value, absl::StrCat(++writes_)};
        lighthouse_->OnStoreReply(request.key, stored, now_);
        busy = true;
      }
    }
  }

  // Returns whether the puppet has something new to report.
  static bool Hear(Puppet& puppet, const v1::LighthouseMessage& message) {
    v1::Report& report = puppet.report;
    if (message.has_welcome()) {
      puppet.hello.set_term(message.welcome().term());
      puppet.hello.set_leader(message.welcome().leader());
      puppet.hello.mutable_endpoint()->set_birth(message.welcome().birth());
    }
    if (message.has_quorum() && message.quorum().plan().epoch() > report.epoch()) {
      puppet.quorum = message.quorum();
      const v1::Plan& plan = puppet.quorum.plan();
      report.clear_join();
      report.set_history(plan.history());
      report.set_epoch(plan.epoch());
      report.set_round(0);
      report.set_ended(false);
      report.set_rolling(puppet.part() == Part::kRolling);
      report.mutable_position()->set_lineage(plan.lineage());
      report.mutable_position()->set_step(plan.step());
      report.mutable_position()->set_damaged(puppet.part() >= Part::kHealer);
      return true;
    }
    const v1::Verdict& verdict = message.verdict();
    if (!message.has_verdict() || !puppet.in_round() || verdict.epoch() != report.epoch()) {
      return false;
    }
    if (verdict.commits() == report.round() && !verdict.has_ending()) return false;
    report.clear_vote();
    report.set_round(verdict.commits());
    report.mutable_position()->set_step(
        protocol::StepAfter(puppet.quorum.plan(), verdict.commits()));
    if (verdict.has_ending()) {
      report.set_ended(true);
      report.mutable_join();
    }
    return true;
  }

  Time now_ = Time() + 1h;
  std::mt19937_64 random_{1};  // NOLINT(cert-msc51-cpp)
  uint64_t sessions_ = 0;
  uint64_t writes_ = 0;
  std::map<std::string, protocol::Versioned> store_;
  std::unique_ptr<protocol::Lighthouse> lighthouse_;
  History history_{1};
};

TEST_F(HealProgressTest, ARollingHealShowsItsProgressAndCostsNothing) {
  Train({"a", "b"});
  Join("c");
  EXPECT_THAT(Text(), ContainsRegex("\nc .* healing, rolling .* nothing received yet\n"));
  Roll("c", 40);

  const v1::JobStatus job = Job();
  EXPECT_EQ(job.state(), v1::JobStatus::STATE_TRAINING);
  EXPECT_EQ(job.lost_seconds(), 0);
  EXPECT_EQ(job.replicas(2).role(), v1::ReplicaStatus::ROLE_HEALING);
  EXPECT_DOUBLE_EQ(job.replicas(2).heal().share_done(), 0.4);
  EXPECT_DOUBLE_EQ(job.replicas(2).heal().seconds(), 4);
  EXPECT_THAT(Text(), HasSubstr("quorum of 2 (at least 1), 1 rolling in, 100 ms a step\n"));
  EXPECT_THAT(Text(), HasSubstr("  40% of 100 MB, 10 MB/s, 6 s left\n"));
  const std::string labels = R"({training_job="llm",run_id="")";
  EXPECT_THAT(Metrics(), HasSubstr("quorum_size" + labels + "} 2\n"));
  EXPECT_THAT(Metrics(), HasSubstr("rolling_replicas" + labels + "} 1\n"));
  EXPECT_THAT(Metrics(), HasSubstr("heal_done_ratio" + labels + ",replica=\"c\"} 0.4\n"));
  EXPECT_THAT(Metrics(), HasSubstr("heal_remaining_seconds" + labels + ",replica=\"c\"} 6\n"));
}

TEST_F(HealProgressTest, ARollingHealIsNotBlamedForAStall) {
  Train({"a"});
  Join("b");
  Roll("b", 1);
  Vote(puppets_["b"]);
  Pass(5s);
  EXPECT_THAT(Job().cause(), testing::StartsWith("a/0 has not voted"));
}

TEST_F(HealProgressTest, OneHealSpansItsRollingEpochsADonorsDeathAndTheLastHeal) {
  Train({"a", "b"});
  Join("c");
  Roll("c", 30);
  Kill("b");
  Roll("c", 70);
  CatchUp("c");
  Fetch("c", 2 * kMB, 5 * kMB);
  Pass(100ms);
  EXPECT_DOUBLE_EQ(Job().replicas(2).heal().share_done(), 1);
  Step();

  EXPECT_THAT(cli::EventLine(HealOf("c"), /*with_job=*/false),
              ContainsRegex("c was healed to step [0-9]+ from a and b: "
                            "102 MB for a state of 100 MB in 10.3 s, 9.9 MB/s"));
  EXPECT_TRUE(HealOf("c").heal().rolled());
  EXPECT_THAT(Metrics(), HasSubstr("heal_bytes_total{training_job=\"llm\",run_id=\"\"} 102000000"));
  EXPECT_THAT(Text(), Not(HasSubstr("HEAL")));
}

TEST_F(HealProgressTest, ABlockingHealThatStallsTheJobSaysHowFarItIs) {
  Train({"a"});
  Join("b", /*rolling=*/false);
  for (uint64_t second = 1; second <= 4; ++second) {
    Fetch("b", 5 * kMB, second * 5 * kMB);
    Pass(1s);
  }
  EXPECT_EQ(Job().cause(),
            "b has been healing from a for 4 s, and has received 20000000 bytes: "
            "20% of 100 MB, 5 MB/s, 16 s left");
  EXPECT_EQ(Job().quorum(), 2);
  EXPECT_FALSE(Job().replicas(1).rolling());
  Step();
  EXPECT_THAT(cli::EventLine(HealOf("b"), /*with_job=*/false),
              HasSubstr(" from a at a:1: 20 MB of 100 MB in 4.1 s"));
}

TEST_F(HealProgressTest, AJoinerThatPassesTheStateOnIsNamed) {
  Train({"a", "b", "c"});
  EXPECT_EQ(HealOf("b").text(), "b was healed to step 0 from a");
  EXPECT_EQ(HealOf("c").text(), "c was healed to step 0 from a through b");
  EXPECT_THAT(HealOf("c").heal().donors(), testing::ElementsAre("b"));
}

TEST_F(HealProgressTest, AHotSpareIsNoPartOfTheQuorumAndMakesNobodyLate) {
  settings_.set_max_replicas(1);
  Train({"a"});
  Join("b");
  CatchUp("b");
  EXPECT_EQ(Job().quorum(), 1);
  for (int i = 0; i < 10; ++i) {
    Vote(puppets_["b"]);
    Step();
  }
  EXPECT_THAT(Text(), HasSubstr("quorum of 1 (at least 1), 1 hot spare, "));
  EXPECT_THAT(Text(), ContainsRegex("\nb .* spare, hot "));
  EXPECT_EQ(Job().replicas(0).lateness_seconds(), 0);
  EXPECT_THAT(Metrics(), HasSubstr("hot_spares{training_job=\"llm\",run_id=\"\"} 1\n"));

  Kill("a");
  Step();
  EXPECT_EQ(Job().hot_spares(), 0);
  EXPECT_EQ(Job().replicas(1).role(), v1::ReplicaStatus::ROLE_CONTRIBUTING);
}

TEST_F(HealProgressTest, ANewLeaderTakesTheRateFromWhatItHasSeen) {
  Train({"a"});
  Join("b");
  Roll("b", 50);
  StartLighthouse();
  Pass(20ms);
  Roll("b", 10);
  EXPECT_THAT(Text(), HasSubstr("  60% of 100 MB, 10 MB/s, 4 s left\n"));
  CatchUp("b");
  Step();
  EXPECT_EQ(HealOf("b").heal().bytes(), 60 * kMB);
  EXPECT_EQ(HealOf("b").heal().seconds(), 0);
}

// A replica of two ranks, which have received 7 MB each in earlier heals.
class HealMeterTest : public testing::Test {
 protected:
  HealMeterTest() { meter_.OnEpoch(/*rolling=*/true, /*chunks=*/true, {"a"}); }

  void Report(uint32_t rank, Duration at, uint64_t received, uint64_t done, uint64_t total) {
    v1::Report report;
    report.set_heal_bytes(7 * kMB + received);
    report.mutable_heal()->set_done(done);
    report.mutable_heal()->set_total(total);
    meter_.OnReport(rank, report.heal_bytes(), report.heal(), /*has_state=*/false, Time(),
                    Time() + at);
  }

  // Both ranks say the same, of 500 MB each.
  void ReportBoth(int second, uint64_t received, uint64_t done) {
    for (const uint32_t rank : {0, 1}) Report(rank, second * 1s, received, done, 500 * kMB);
  }

  std::string Text() const { return protocol::DescribeHealSoFar(meter_.Describe()); }

  protocol::HealMeter meter_{{7 * kMB, 7 * kMB}, /*timed=*/true};
};

TEST_F(HealMeterTest, TheShareIsUnknownUntilEveryRankHasGivenItsSize) {
  Report(0, 100ms, kMB, kMB, 30 * kMB);
  EXPECT_EQ(Text(), "1 MB received");
  Report(1, 500ms, kMB, 0, 0);
  EXPECT_EQ(Text(), "2 MB received, 4 MB/s");
  Report(1, 500ms, kMB, kMB, 10 * kMB);
  EXPECT_EQ(Text(), "5% of 40 MB, 4 MB/s, 10 s left");
}

TEST_F(HealMeterTest, StateThatWasFoundEqualSoonCeasesToShortenTheTimeLeft) {
  for (int second = 1; second <= 4; ++second)
    ReportBoth(second, second * kMB, (400 + second) * kMB);
  EXPECT_EQ(Text(), "80% of 1 GB, 2 MB/s, 96 s left");
}

TEST_F(HealMeterTest, BurstsAreSmoothed) {
  for (int second = 1; second <= 400; ++second) {
    const uint64_t bytes = 10 * kMB * (second / 10);
    ReportBoth(second, bytes, bytes);
    if (second < 200) continue;
    ASSERT_NEAR(meter_.Describe().bytes_per_second, 2e6, 4e5) << second;
  }
}

TEST_F(HealMeterTest, AHealThatStandsHasNoRateAndNoTimeLeft) {
  for (int second = 1; second <= 5; ++second) ReportBoth(second, 50 * kMB, 50 * kMB);
  EXPECT_EQ(Text(), "10% of 1 GB");
}

TEST_F(HealMeterTest, AHealThatStartsOverHasATimeLeftAgainAtOnce) {
  for (int second = 1; second <= 400; ++second) ReportBoth(second, second * kMB, second * kMB);
  ReportBoth(401, 400 * kMB, 0);
  ReportBoth(402, 410 * kMB, 10 * kMB);
  EXPECT_EQ(Text(), "2% of 1 GB, 20 MB/s, 49 s left");
  EXPECT_EQ(meter_.Describe().bytes, 820 * kMB);
}

TEST_F(HealMeterTest, AbsurdReportsGiveFiguresWithinBounds) {
  constexpr uint64_t kHuge = uint64_t{1} << 62;
  Report(0, 1s, 0, 1, kHuge);
  Report(1, 1s, 0, kHuge, 1);
  EXPECT_EQ(meter_.Describe().done, 2);
  EXPECT_EQ(meter_.Describe().left, 365 * 24h);
}

}  // namespace
}  // namespace lightship::monitor
