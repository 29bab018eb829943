// What a lighthouse and a rank do differently in a job of many ranks.

#include "lib/protocol/rank/leader_link.h"
#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using Crowd = Story;

TEST_F(Crowd, LinkTestsThatAreSentInTurnsReachMembersThatNeedNoHeartbeats) {
  cluster_.config.answers_at_once = 1;
  spec().compute = 50ms;
  Train({"a", "b", "c"});
  Start({"d"});
  EXPECT_LT(RunUntilCommitBy({"a", "b", "c", "d"}), 2s);
}

TEST(Heartbeats, AReportThatGetsNoAnswerDoesNotPutThemOff) {
  v1::Hello hello;
  *hello.mutable_settings() = DefaultSettings();
  hello.mutable_settings()->set_ranks_per_replica(2048);
  Time now;
  protocol::LeaderLink link(hello, 10min, now);
  protocol::RankEffects effects;
  link.OnStreamOpened(effects);
  v1::LighthouseMessage welcome;
  welcome.mutable_welcome()->set_term(1);
  ASSERT_OK(link.OnMessage(welcome, effects).status());
  while (true) {
    link.NewReport(/*heartbeat=*/false, effects);
    link.Advance(now += 50ms);
    if (link.Tick(/*members=*/2, effects) || effects.hang_up) break;
  }
  EXPECT_EQ(now - Time(), 750ms);
}

}  // namespace
}  // namespace lightship::sim
