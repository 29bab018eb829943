#include "lib/protocol/lighthouse/choices.h"

#include <gmock/gmock.h>

#include <optional>
#include <string>

namespace lightship::protocol {
namespace {

class ChoicesTest : public testing::Test {
 protected:
  // Who is answered and with what, such as "1 2 get x", in a job of lineage 7.
  std::string Propose(int session, uint64_t step, uint64_t topic, std::optional<std::string> value,
                      uint64_t lineage = 7) {
    v1::Report report;
    report.mutable_position()->set_lineage(lineage);
    report.mutable_position()->set_step(step);
    report.mutable_proposal()->set_topic(topic);
    if (value) report.mutable_proposal()->set_value(*value);
    const Send send = choices_.OnProposal(static_cast<SessionId>(session), report, 7);
    std::string text;
    for (const SessionId to : send.to) text += std::to_string(static_cast<int>(to)) + " ";
    const v1::Proposal& choice = send.message.pulse().choice();
    return send.to.empty() ? "" : text + (choice.has_value() ? "get " + choice.value() : "keep");
  }

 private:
  Choices choices_;
};

TEST_F(ChoicesTest, TheFirstValueForATopicWinsAndListenersWaitForIt) {
  EXPECT_EQ(Propose(1, 5, 0, std::nullopt), "");
  EXPECT_EQ(Propose(2, 5, 0, "x"), "1 2 get x");
  EXPECT_EQ(Propose(3, 5, 0, "y"), "3 get x");
  EXPECT_EQ(Propose(3, 5, 1, "y"), "3 get y");
}

TEST_F(ChoicesTest, ARankThatIsBehindOrOfAnotherLineageKeepsItsOwnAndDisturbsNobody) {
  EXPECT_EQ(Propose(1, 5, 0, "x"), "1 get x");
  EXPECT_EQ(Propose(1, 6, 0, "y"), "1 get y");
  EXPECT_EQ(Propose(2, 5, 0, "z"), "2 keep");
  EXPECT_EQ(Propose(2, 9, 0, "z", /*lineage=*/8), "2 keep");
  EXPECT_EQ(Propose(3, 6, 0, "z"), "3 get y");
}

TEST_F(ChoicesTest, TopicsAreBounded) {
  for (uint64_t topic = 0; topic < 64; ++topic) EXPECT_EQ(Propose(1, 5, topic, "x"), "1 get x");
  EXPECT_EQ(Propose(1, 5, 64, "x"), "1 keep");
  EXPECT_EQ(Propose(2, 5, 63, "y"), "2 get x");
}

}  // namespace
}  // namespace lightship::protocol
