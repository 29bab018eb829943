#include "server/store/sweeper.h"

#include "lib/protocol/common/formats.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::server {
namespace {

using test::Require;
using testing::ElementsAre;

constexpr int64_t kCutoffMs = 1'000'000'000'000;
constexpr Duration kKeep = std::chrono::hours(1);
constexpr int64_t kNowMs = kCutoffMs + kKeep / std::chrono::milliseconds(1);
constexpr int64_t kWeekMs = int64_t{7} * 24 * 3600 * 1000;

std::string Record(bool finished, int64_t unix_ms, int64_t written_ms = 0) {
  v1::JobRecord record;
  record.set_history(1);
  v1::Settings& settings = *record.mutable_settings();
  settings.set_ranks_per_replica(1);
  settings.set_min_replicas(1);
  settings.set_batches_per_replica(1);
  settings.set_heartbeat_timeout_ms(1000);
  settings.set_straggler_timeout_ms(1000);
  settings.set_max_retries(1);
  record.set_finished(finished);
  record.set_finished_unix_ms(unix_ms);
  record.set_written_unix_ms(written_ms);
  return protocol::Encode(record);
}

class SweepTest : public testing::Test {
 protected:
  void Put(const std::string& key, const std::string& value) {
    Require(store_->CompareAndSwap(key, Require(store_->Read(key)).version, value));
  }

  // Gives the keys that are left.
  std::vector<std::string> SweepWith(const KeysInUse& in_use, int64_t now_ms = kNowMs,
                                     Duration keep = kKeep) {
    Require(Sweep(*store_, absl::FromUnixMillis(now_ms), keep, in_use));
    return Require(store_->List(""));
  }

  const std::string expired_ = Record(/*finished=*/true, kCutoffMs - 1);
  const test::TempDir directory_;
  const std::shared_ptr<Store> store_ = Require(OpenStore("file:" + directory_.path()));
};

TEST_F(SweepTest, RemovesOnlyWhatFinishedLongAgoAndIsNotInUse) {
  test::WriteFile(directory_ / "job-damaged.record", "no stamp");
  Put("job-cut", expired_.substr(0, expired_.size() - 1));
  Put("job-expired", expired_);
  Put("job-loaded", expired_);
  Put("job-recent", Record(/*finished=*/true, kCutoffMs));
  Put("job-running", Record(/*finished=*/false, kCutoffMs - 1));
  Put("job-undated", Record(/*finished=*/true, 0));
  EXPECT_THAT(SweepWith([] { return std::set<std::string>{"job-loaded"}; }),
              ElementsAre("job-cut", "job-damaged", "job-loaded", "job-recent", "job-running",
                          "job-undated"));
}

TEST_F(SweepTest, AnUnfinishedJobGoesOnceNobodyHasWrittenItForAWeekOrLongerIfAsked) {
  const auto loaded = [] { return std::set<std::string>{"job-loaded"}; };
  Put("job-abandoned", Record(/*finished=*/false, 0, kNowMs - kWeekMs - 1));
  Put("job-loaded", Record(/*finished=*/false, 0, kNowMs - kWeekMs - 1));
  Put("job-paused", Record(/*finished=*/false, 0, kNowMs - kWeekMs));
  Put("job-released", Record(/*finished=*/false, 0));
  EXPECT_THAT(SweepWith(loaded, kNowMs, std::chrono::days(8)), testing::SizeIs(4));
  EXPECT_THAT(SweepWith(loaded), ElementsAre("job-loaded", "job-paused", "job-released"));
  // A record of the first release has no date, so its week begins with the first sweep.
  EXPECT_THAT(SweepWith(loaded, kNowMs + kWeekMs), ElementsAre("job-loaded", "job-released"));
  EXPECT_THAT(SweepWith(loaded, kNowMs + kWeekMs + 1), ElementsAre("job-loaded"));
}

TEST_F(SweepTest, AStandbyRemovesNothing) {
  Put("job-a", expired_);
  EXPECT_THAT(SweepWith([] { return std::nullopt; }), ElementsAre("job-a"));
}

TEST_F(SweepTest, SparesAJobThatIsClaimedMeanwhile) {
  Put("job-a", expired_);
  Put("job-b", expired_);
  const auto claim = [&] {
    Put("job-a", expired_);
    return std::set<std::string>();
  };
  EXPECT_THAT(SweepWith(claim), ElementsAre("job-a"));
}

}  // namespace
}  // namespace lightship::server
