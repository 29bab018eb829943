#include <atomic>

#include "server/health/health_server.h"
#include "server/lighthouse/server.h"
#include "tests/support/loopback.h"
#include "tests/support/probe.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::server {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Probe;
using test::Require;

TEST(HealthTest, ServesWhileTheLoopTurns) {
  std::atomic<bool> stuck = false;
  const auto health = Require(HealthServer::Start(
      "127.0.0.1:0", [&] { return stuck ? Clock::now() - kStuckAfter : Clock::now(); }));
  for (const bool now_stuck : {false, true, false}) {
    stuck = now_stuck;
    EXPECT_EQ(Require(Probe(health->address())), !now_stuck);
  }
}

TEST(HealthTest, ALighthousesTurnsStopWithItsLoop) {
  const auto store = Require(OpenStore("memory:"));
  auto leader = Require(LighthouseServer::Start({.store = store, .lease = test::kPatience}));
  std::atomic<bool> hold = false;
  std::atomic<bool> held = false;
  const auto on_event = [&](const protocol::Event&) {
    held = hold.load();
    hold.wait(true);
  };
  const auto standby = Require(LighthouseServer::Start({.store = store, .on_event = on_event}));
  ASSERT_FALSE(standby->leading());
  const Time started = Clock::now();
  test::Await("a standby's loop to turn", [&] { return standby->last_turn() > started; });

  hold = true;
  leader.reset();
  test::Await("the loop to stick", [&] { return held.load(); });
  const Time stuck = Clock::now();
  EXPECT_LE(standby->last_turn(), stuck);
  hold = false;
  hold.notify_all();
  test::Await("it to turn again", [&] { return standby->last_turn() > stuck; });
}

TEST(HealthTest, AnswersDespiteIdleConnectionsAndBadRequests) {
  const test::ReservedPort port;
  const auto health = Require(HealthServer::Start(port.address(), Clock::now));
  std::vector<net::Descriptor> idle(50);
  for (net::Descriptor& connection : idle) connection = test::ConnectToLoopback(port.port());
  EXPECT_THAT(Probe(port.address(), "other"), Fails(StatusCode::kNotFound, "no service name"));
  EXPECT_THAT(Probe(port.address(), std::string(2000, 'x')),
              Fails(StatusCode::kResourceExhausted, ""));
  EXPECT_TRUE(Require(Probe(port.address())));
}

TEST(HealthTest, RefusesAnAddressThatItCannotHave) {
  test::ReservedPort taken;
  taken.Listen();
  EXPECT_THAT(HealthServer::Start(taken.address(), Clock::now).status().ToString(),
              testing::HasSubstr(taken.address()));
  EXPECT_THAT(HealthServer::Start("127.0.0.1", Clock::now),
              Fails(StatusCode::kInvalidArgument, "no port"));
}

}  // namespace
}  // namespace lightship::server
