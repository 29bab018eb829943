#include "lib/protocol/common/leader_search.h"

#include <gmock/gmock.h>

#include <vector>

#include "absl/strings/str_cat.h"

namespace lightship::protocol {
namespace {

using std::chrono::milliseconds;

class LeaderSearchTest : public testing::Test {
 protected:
  static std::string Name(const LeaderSearch::Target& target) {
    return target.given.empty() ? absl::StrCat(target.address) : target.given;
  }

  // Opens a stream, and returns its first choice: a given address, or the index of a configured
  // one.
  std::string Open() { return Name(search_.Open().front()); }

  // The same, for all its candidates.
  std::string OpenAll() {
    std::string names;
    for (const LeaderSearch::Target& target : search_.Open()) names += Name(target);
    return names;
  }

  void Learn(const std::vector<std::string>& lighthouses) {
    v1::SessionResponse response;
    response.mutable_lighthouses()->Add(lighthouses.begin(), lighthouses.end());
    search_.OnResponse(response);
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

TEST_F(LeaderSearchTest, OffersTheStandbysOfTheLatestLeaderAfterTheConfiguredAddresses) {
  EXPECT_EQ(OpenAll(), "012");
  BeServed();
  Learn({"leader", "x", "y"});
  EXPECT_EQ(Name(BeWarned().value().target), "x");
  search_.OnEnded();
  EXPECT_EQ(OpenAll(), "012xy");
  BeRedirected("r");
  EXPECT_EQ(OpenAll(), "r12xy0");
  BeServed();
  Learn({"x"});
  EXPECT_EQ(OpenAll(), "012");
  std::vector<std::string> crowd(100, "s");
  crowd[0] = "leader";
  Learn(crowd);
  EXPECT_EQ(OpenAll(), "12ssssssss0");
}

TEST_F(LeaderSearchTest, TriesASilentAddressLessOftenInALargeJob) {
  Open();
  v1::LighthouseMessage message;
  message.mutable_quorum()->mutable_member()->add_ranks();
  message.mutable_quorum()->mutable_plan()->set_members(8);
  Receive(message);
  EXPECT_EQ(search_.retry_gap(), milliseconds(100));
  message.mutable_quorum()->mutable_plan()->set_members(4096);
  Receive(message);
  EXPECT_EQ(search_.retry_gap(), milliseconds(1000));
}

TEST_F(LeaderSearchTest, ProbesEachAddressOnceWhenTheLeaseLapses) {
  Open();
  BeServed();
  const LeaderSearch::Probe first = BeWarned().value();
  EXPECT_EQ(first.target.address, 0);
  EXPECT_EQ(first.question.job(), "j");
  EXPECT_EQ(first.question.term(), 7);
  EXPECT_TRUE(first.question.scout());
  EXPECT_FALSE(BeWarned().has_value());
  EXPECT_EQ(search_.OnProbeAnswer("").value().target.address, 1);
  EXPECT_EQ(search_.OnProbeAnswer("").value().target.address, 2);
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
