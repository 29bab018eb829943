#include "lib/protocol/common/leader_search.h"

#include <gmock/gmock.h>

#include <vector>

#include "absl/strings/str_cat.h"

namespace lightship::protocol {
namespace {

using std::chrono::milliseconds;

class LeaderSearchTest : public testing::Test {
 protected:
  // Opens a stream, and returns its redirect or else the index of its address.
  std::string Open() {
    const LeaderSearch::Target target = search_.Open();
    return target.redirect.empty() ? absl::StrCat(target.address) : target.redirect;
  }

  std::optional<LeaderSearch::Probe> Receive(const v1::LighthouseMessage& message) {
    v1::SessionResponse response;
    response.add_deliveries()->add_channels(0);
    *response.mutable_deliveries(0)->mutable_message() = message;
    return search_.OnResponse(response);
  }

  void BeServed() {
    v1::RankMessage hello;
    hello.mutable_hello()->set_job("j");
    search_.OnSend(hello);
    v1::LighthouseMessage message;
    message.mutable_welcome()->set_term(7);
    Receive(message);
    message.mutable_pulse();
    Receive(message);
  }

  void BeRedirected(const std::string& address) {
    v1::LighthouseMessage message;
    message.mutable_redirect()->set_address(address);
    Receive(message);
    search_.OnHangUp(address, /*silent=*/false);
    search_.OnEnded();
  }

  std::optional<LeaderSearch::Probe> BeWarned() {
    v1::LighthouseMessage message;
    message.mutable_pulse()->set_lease_lapsed(true);
    return Receive(message);
  }

  LeaderSearch search_{3};
};

TEST_F(LeaderSearchTest, GoesRoundTheAddressesWithABoundedBackOff) {
  std::string order;
  std::vector<int64_t> waits;
  for (int i = 0; i < 8; ++i) {
    order += Open();
    waits.push_back(search_.OnEnded() / milliseconds(1));
  }
  EXPECT_EQ(order, "01201201");
  EXPECT_THAT(waits, testing::ElementsAre(5, 10, 20, 40, 80, 160, 200, 200));
}

TEST_F(LeaderSearchTest, StartsAtOnceFromTheFirstAddressAfterAStreamThatWasServed) {
  Open();
  search_.OnEnded();
  EXPECT_EQ(Open(), "1");
  BeServed();
  EXPECT_EQ(search_.OnEnded(), Duration());
  EXPECT_EQ(Open(), "0");
}

TEST_F(LeaderSearchTest, PassesOverAnAddressThatFellSilent) {
  EXPECT_EQ(Open(), "0");
  BeServed();
  search_.OnHangUp("", /*silent=*/true);
  search_.OnEnded();
  EXPECT_EQ(Open(), "1");
}

TEST_F(LeaderSearchTest, DoesNotFollowTwoRedirectsInARow) {
  Open();
  BeRedirected("x");
  EXPECT_EQ(Open(), "x");
  BeRedirected("y");
  EXPECT_EQ(Open(), "1");
}

TEST_F(LeaderSearchTest, ProbesEachAddressOnceWhenTheLeaseLapses) {
  Open();
  BeServed();
  const LeaderSearch::Probe first = BeWarned().value();
  EXPECT_EQ(first.address, 0);
  EXPECT_EQ(first.question.ShortDebugString(), R"(job: "j" term: 7 scout: true)");
  EXPECT_FALSE(BeWarned().has_value());
  EXPECT_EQ(search_.OnProbeAnswer("").value().address, 1);
  EXPECT_EQ(search_.OnProbeAnswer("").value().address, 2);
  EXPECT_FALSE(search_.OnProbeAnswer("").has_value());
  EXPECT_FALSE(search_.superseded());
  EXPECT_TRUE(BeWarned().has_value());
}

TEST_F(LeaderSearchTest, GoesToTheLaterLeaderThatAProbeFinds) {
  Open();
  BeServed();
  BeWarned();
  EXPECT_FALSE(search_.OnProbeAnswer("later").has_value());
  EXPECT_TRUE(search_.superseded());
  search_.OnEnded();
  EXPECT_EQ(Open(), "later");
  EXPECT_FALSE(search_.superseded());
}

}  // namespace
}  // namespace lightship::protocol
