// What a lighthouse's state machine does so that no client, and no lost store, strands other jobs.

#include "lib/protocol/common/limits.h"

#include <gmock/gmock.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/lighthouse/lighthouse.h"

namespace lightship::protocol {
namespace {

using std::chrono::seconds;

class Leader : public ::testing::Test {
 protected:
  Leader() { Settle(); }

  uint64_t SendHello(const std::function<void(v1::Hello&)>& fill = [](v1::Hello&) {}) {
    v1::Hello hello;
    hello.set_protocol_version(kProtocolVersion);
    hello.set_job("job");
    hello.set_replica("a");
    hello.mutable_endpoint()->set_incarnation(++last_id_);
    hello.mutable_endpoint()->set_address("host:1");
    v1::Settings& settings = *hello.mutable_settings();
    settings.set_ranks_per_replica(1);
    settings.set_min_replicas(1);
    settings.set_batches_per_replica(1);
    settings.set_heartbeat_timeout_ms(3'600'000);
    settings.set_straggler_timeout_ms(1);
    settings.set_max_retries(1);
    fill(hello);
    const uint64_t session = last_id_;
    lighthouse_.OnHello(SessionId{session}, hello, now_);
    return session;
  }

  uint64_t SendHelloInRun(size_t run) {
    return SendHello([&](v1::Hello& hello) { hello.set_run_id(absl::StrCat(run)); });
  }

  const v1::LighthouseMessage& Answer(uint64_t session) {
    Settle();
    return heard_.at(session).front();
  }

  // Carries out the lighthouse's effects until it has none left. The store starts empty, and never
  // finds a write's version outdated.
  void Settle() {
    for (bool busy = true; std::exchange(busy, false);) {
      const Effects effects = lighthouse_.TakeEffects();
      for (const Send& send : effects.sends) {
        for (const SessionId to : send.to)
          heard_[static_cast<uint64_t>(to)].push_back(send.message);
      }
      for (const StoreRequest& request : effects.store_requests) {
        if (request.value && store_works_) {
          store_[request.key] = {*request.value, absl::StrCat(++last_id_)};
        }
        const StoreReply reply = store_[request.key];
        lighthouse_.OnStoreReply(request.key, store_works_ ? reply : absl::UnavailableError("down"),
                                 now_);
        busy = true;
      }
    }
  }

  void Pass(Duration time) {
    for (const Time end = now_ + time; now_ < end; Settle()) {
      lighthouse_.Tick(now_ += LighthouseConfig().tick);
    }
  }

  Time now_;
  uint64_t last_id_ = 0;
  bool store_works_ = true;
  std::map<std::string, Versioned> store_;
  std::map<uint64_t, std::vector<v1::LighthouseMessage>> heard_;
  Lighthouse lighthouse_{{.address = "here:1", .random = [this] { return ++last_id_; }}, now_};
};

TEST_F(Leader, WarnsItsRanksOnlyWhileItsLeaseHasLapsed) {
  const uint64_t rank = SendHello();
  const auto warnings = [&] {
    return std::ranges::count_if(heard_[rank], [](auto& m) { return m.pulse().lease_lapsed(); });
  };
  Pass(seconds(10));
  EXPECT_EQ(warnings(), 0);
  store_works_ = false;
  Pass(seconds(9));
  EXPECT_EQ(warnings(), 3) << "after 2, 4 and 8 s";
  EXPECT_TRUE(lighthouse_.leading());
  store_works_ = true;
  Pass(seconds(30));
  EXPECT_EQ(warnings(), 3);
}

TEST_F(Leader, WarnsTheRestOftenOnceARankHasLeftWhileItsLeaseHasLapsed) {
  const uint64_t stays = SendHello();
  const uint64_t leaves = SendHello([](v1::Hello& hello) { hello.set_replica("b"); });
  Pass(seconds(1));
  store_works_ = false;
  Pass(seconds(24));
  heard_.clear();
  lighthouse_.OnClose(SessionId{leaves}, /*rank_gone=*/true, now_);
  Pass(seconds(2));
  EXPECT_GE(std::ranges::count_if(heard_[stays], [](auto& m) { return m.pulse().lease_lapsed(); }),
            3);
}

TEST_F(Leader, GivesItsAddressOnlyToAProbeFromAnEarlierTermAndLoadsNoJobForIt) {
  for (const uint64_t term : {0, 1, 2}) {
    const uint64_t probe = SendHello([&](v1::Hello& hello) {
      hello.set_scout(true);
      hello.set_term(term);
    });
    EXPECT_EQ(Answer(probe).redirect().address(), term == 0 ? "here:1" : "");
  }
  EXPECT_THAT(lighthouse_.Status(), ::testing::IsEmpty());
  EXPECT_EQ(Answer(SendHello()).welcome().term(), 1);
}

TEST_F(Leader, MovesAboveAClaimedTermOnlyNowAndThen) {
  const auto claim = [&](uint64_t term) {
    return Answer(SendHello([&](v1::Hello& hello) { hello.set_term(term); }))
        .redirect()
        .not_leader();
  };
  EXPECT_TRUE(claim(10));
  EXPECT_FALSE(claim(20)) << "that would have a sidecar reconnect all its ranks";
  EXPECT_EQ(Answer(SendHello()).welcome().term(), 11);
  Pass(seconds(4));
  EXPECT_TRUE(claim(20));
  EXPECT_EQ(Answer(SendHello()).welcome().term(), 21);
}

TEST_F(Leader, KeepsRoomInTheStoresQueueAndItsOwnTableForOtherJobs) {
  const auto other = [](v1::Hello& hello) { hello.set_job("other"); };
  for (size_t run = 0; run < kMaxRunsLoadingPerJob; ++run) SendHelloInRun(run);
  const uint64_t one_too_many = SendHelloInRun(kMaxRunsLoadingPerJob);
  EXPECT_TRUE(Answer(SendHello(other)).has_welcome());
  EXPECT_THAT(Answer(one_too_many).redirect().reason(), ::testing::HasSubstr("being loaded"));

  for (size_t run = kMaxRunsLoadingPerJob; run < kMaxRunsPerJob; ++run) {
    ASSERT_TRUE(Answer(SendHelloInRun(run)).has_welcome());
  }
  EXPECT_THAT(Answer(SendHelloInRun(kMaxRunsPerJob)).dismissal().text(),
              ::testing::HasSubstr("1024 runs"));
  EXPECT_TRUE(Answer(SendHelloInRun(0)).has_welcome());
  EXPECT_TRUE(Answer(SendHello([](v1::Hello& hello) { hello.set_job("third"); })).has_welcome());
}

TEST_F(Leader, StoresAReadableRecordForARankAtTheLastBatchIndex) {
  const uint64_t rank = SendHello();
  Settle();
  v1::Report report;
  report.mutable_join()->mutable_ledger()->set_next(kMaxBatchIndex);
  lighthouse_.OnReport(SessionId{rank}, report, now_);
  Pass(seconds(1));
  const auto record = DecodeJobRecord(store_.at(JobKey({.job = "job"})).value);
  ASSERT_TRUE(record.ok()) << record.status();
  EXPECT_EQ(record->plan().ledger_after_first().next(), kMaxBatchIndex + 1);
}

}  // namespace
}  // namespace lightship::protocol
