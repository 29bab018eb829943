#include "lib/protocol/common/capabilities.h"

#include "lib/protocol/common/limits.h"
#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

using test::Fails;
using testing::HasSubstr;

// Plays a rank to a real lighthouse, and a lighthouse to a real rank.
class Handshake : public testing::Test {
 protected:
  Handshake() {
    hello_.set_protocol_version(protocol::kProtocolVersion);
    hello_.set_job("job");
    hello_.set_replica("a");
    hello_.mutable_endpoint()->set_incarnation(1);
    hello_.mutable_endpoint()->set_address("a:1");
    *hello_.mutable_settings() = DefaultSettings();
    Settle();
  }

  // Returns the lighthouse's answer to `hello_`.
  v1::LighthouseMessage Greet() {
    lighthouse_.OnHello(protocol::SessionId{++sessions_}, hello_, Time());
    return Settle().at(0).message;
  }

  void Resign() { lighthouse_.Resign(Time()); }

  // Returns what the rank does about a Welcome that offers these.
  static protocol::RankEffects Welcome(protocol::Rank& rank,
                                       const std::vector<std::string>& offers) {
    rank.OnStreamOpened(Time());
    rank.TakeEffects();
    v1::LighthouseMessage message;
    v1::Welcome& welcome = *message.mutable_welcome();
    welcome.set_term(1);
    welcome.set_birth(1);
    for (const std::string& offer : offers) welcome.mutable_capabilities()->add_offers(offer);
    rank.OnMessage(message, Time());
    return rank.TakeEffects();
  }

  v1::Hello hello_;

 private:
  // Answers store requests as an empty store would, and returns all that was sent meanwhile.
  std::vector<protocol::Send> Settle() {
    std::vector<protocol::Send> sent;
    for (bool busy = true; busy;) {
      protocol::Effects effects = lighthouse_.TakeEffects();
      sent.insert(sent.end(), effects.sends.begin(), effects.sends.end());
      busy = !effects.store_requests.empty();
      for (const protocol::StoreRequest& request : effects.store_requests) {
        lighthouse_.OnStoreReply(request.key,
                                 protocol::Versioned{.version = request.value ? "1" : ""}, Time());
      }
    }
    return sent;
  }

  Random random_{1};
  protocol::Lighthouse lighthouse_{{.random = [this] { return random_.Next(); }}, Time()};
  uint64_t sessions_ = 0;
};

TEST_F(Handshake, ALighthouseServesAReleasedRankAndSaysWhatItOffers) {
  EXPECT_THAT(Greet().welcome().capabilities().offers(), testing::Contains("core"));
}

TEST_F(Handshake, ALighthouseServesALaterRankThatNeedsNothingNew) {
  hello_.set_protocol_version(2);
  *hello_.mutable_capabilities() = protocol::OwnCapabilities();
  hello_.mutable_capabilities()->add_offers("teleport");
  EXPECT_TRUE(Greet().has_welcome());
}

TEST_F(Handshake, ALighthouseNamesWhatEitherSideLacks) {
  hello_.mutable_capabilities()->add_needs("teleport");
  const v1::Dismissal dismissal = Greet().dismissal();
  EXPECT_EQ(dismissal.code(), static_cast<int>(absl::StatusCode::kFailedPrecondition));
  EXPECT_EQ(dismissal.text(),
            R"(this trainer needs "teleport", which the lighthouse lacks; upgrade the lighthouse)");

  hello_.mutable_capabilities()->Clear();
  hello_.mutable_capabilities()->add_offers("teleport");
  EXPECT_THAT(Greet().dismissal().text(), HasSubstr(R"(the lighthouse needs "core")"));
}

TEST_F(Handshake, ALighthouseThatLacksSomethingDoesNotDismissARankThatMayHoldState) {
  hello_.mutable_capabilities()->add_needs("teleport");
  hello_.mutable_endpoint()->set_birth(1);
  EXPECT_THAT(Greet().redirect().reason(), HasSubstr("upgrade the lighthouse"));
}

TEST_F(Handshake, OnlyALeaderJudgesCapabilitiesAndNotThoseOfAProbe) {
  hello_.mutable_capabilities()->add_needs("teleport");
  hello_.set_scout(true);
  EXPECT_EQ(Greet().redirect().reason(), "it leads in a later term");
  hello_.set_scout(false);
  Resign();
  EXPECT_TRUE(Greet().redirect().not_leader());
}

TEST_F(Handshake, AListOfCapabilitiesIsBounded) {
  for (int i = 0; i <= protocol::kMaxCapabilities; ++i) {
    hello_.mutable_capabilities()->add_offers("core");
  }
  EXPECT_THAT(Greet().dismissal().text(), HasSubstr("list of capabilities"));
}

TEST_F(Handshake, ARankSaysWhatItOffersAndWorksWithAReleasedLighthouse) {
  protocol::Rank rank(hello_, 1min, Time());
  rank.OnStreamOpened(Time());
  const v1::Hello sent = rank.TakeEffects().messages.at(0).hello();
  EXPECT_THAT(sent.capabilities().offers(), testing::Contains("core"));
  // The first release refuses any other number.
  EXPECT_EQ(sent.protocol_version(), 1);
  EXPECT_TRUE(Welcome(rank, {}).messages.at(0).has_report());
}

TEST_F(Handshake, ANewRankFailsIfAReleasedLighthouseLacksWhatItNeeds) {
  hello_.mutable_capabilities()->add_needs("teleport");
  protocol::Rank rank(hello_, 1min, Time());
  EXPECT_TRUE(Welcome(rank, {}).messages.empty());
  EXPECT_THAT(rank.error(), Fails(absl::StatusCode::kFailedPrecondition, R"(needs "teleport")"));
}

TEST_F(Handshake, ARankInTheJobWaitsOutAFailoverToALighthouseThatLacksWhatItNeeds) {
  hello_.mutable_capabilities()->add_needs("teleport");
  protocol::Rank rank(hello_, 1min, Time());
  Welcome(rank, {"core", "teleport"});
  const protocol::RankEffects effects = Welcome(rank, {"core"});
  EXPECT_TRUE(effects.hang_up);
  EXPECT_TRUE(effects.messages.empty());
  EXPECT_FALSE(rank.stopped());
  EXPECT_TRUE(Welcome(rank, {"core", "teleport"}).messages.at(0).has_report());
}

}  // namespace
}  // namespace lightship::sim
