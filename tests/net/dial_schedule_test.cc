#include "lib/net/dial_schedule.h"

#include <gmock/gmock.h>

#include <set>

#include "absl/strings/str_cat.h"
#include "lib/net/dial.h"

namespace lightship::net {
namespace {

using std::chrono::milliseconds;

class DialScheduleTest : public testing::Test {
 protected:
  // Lets time pass, and lists the tries with their milliseconds. All are silent but `refusing_`.
  std::string Tries(int length_ms) {
    std::string tries;
    for (const int end = ms_ + length_ms; ms_ < end; ++ms_) {
      while (const auto address = schedule_.TakeDue(now())) {
        absl::StrAppend(&tries, *address, ms_, " ");
        if (refusing_.contains(*address)) schedule_.OnFailure(*address, now());
      }
    }
    return tries;
  }

  Time now() const { return Time(milliseconds(ms_)); }

  int ms_ = 0;
  std::set<std::string> refusing_;
  DialSchedule schedule_;
};

TEST_F(DialScheduleTest, GivesEachAddressAHeadStartAndTriesSilentOnesAgain) {
  schedule_.Begin({"a", "b", "a", "c"}, now(), milliseconds(250));
  EXPECT_THAT(schedule_.Eligible(now()), testing::ElementsAre("a"));
  EXPECT_EQ(Tries(500), "a0 b100 c200 a250 b350 c450 ");
}

TEST_F(DialScheduleTest, AFailureEndsOneHeadStartAndEarnsABackOff) {
  refusing_ = {"a"};
  schedule_.Begin({"a", "b", "c"}, now(), milliseconds(1000));
  EXPECT_EQ(Tries(600), "a0 b0 a5 a15 a35 a75 c100 a155 a315 a515 ");
}

TEST_F(DialScheduleTest, AnAddressThatIsKnownToBeSilentHoldsUpNoLaterSearch) {
  schedule_.Begin({"a", "b"}, now(), milliseconds(1000));
  EXPECT_EQ(Tries(150), "a0 b100 ");
  schedule_.OnAnswer("b");
  schedule_.Begin({"a", "b"}, now(), milliseconds(1000));
  EXPECT_EQ(Tries(150), "b150 ");
}

TEST_F(DialScheduleTest, ReachesTheLastOfManyAddressesSoon) {
  std::vector<std::string> many;
  for (char name = 'a'; name <= 'z'; ++name) many.emplace_back(1, name);
  schedule_.Begin(many, now(), milliseconds(100));
  EXPECT_THAT(Tries(400), testing::HasSubstr("z"));
}

TEST_F(DialScheduleTest, SlowsDownAtAnAddressThatStaysSilent) {
  schedule_.Begin({"a"}, now(), milliseconds(100));
  EXPECT_GE(std::ranges::count(Tries(2000), 'a'), 17);
  Tries(10'000);
  EXPECT_EQ(std::ranges::count(Tries(2000), 'a'), 4);
}

TEST(Target, AFinalDotGoesToTheResolverAndIsNotAskedOfTheCertificate) {
  const Target target(ParseAddress("lighthouse.example.:1").value());
  EXPECT_EQ(target.address.host, "lighthouse.example.");
  EXPECT_EQ(target.name, "lighthouse.example");
}

}  // namespace
}  // namespace lightship::net
