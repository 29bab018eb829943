#include "lib/protocol/lighthouse/heal_routes.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <vector>

#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

v1::Plan PlanOf(uint32_t holders, uint32_t spares, uint32_t healers, uint32_t rolling) {
  v1::Plan plan;
  plan.set_holders(holders);
  plan.set_spares(spares);
  plan.set_rolling(rolling);
  plan.set_members(holders + spares + healers + rolling);
  plan.set_chunks(true);
  return plan;
}

v1::Member JoinerOf(uint32_t index, uint32_t donor) {
  v1::Member member;
  member.set_index(index);
  member.set_donor(donor);
  return member;
}

void ExpectSoundRoutes(const v1::Plan& plan) {
  SCOPED_TRACE(plan.ShortDebugString());
  std::vector<int> hops(plan.members());
  std::vector<int> served(plan.members());
  uint32_t from_holders = 0;
  for (uint32_t index = 0; index < plan.members(); ++index) {
    const std::optional<uint32_t> parent = PassedOnBy(plan, index);
    if (PartOf(plan, index) != Part::kHealer) {
      ASSERT_FALSE(parent) << index;
    } else if (!parent) {
      ++from_holders;
    } else {
      // An earlier healer, so there is no circle, and one that has the same holder's own state.
      ASSERT_LT(*parent, index);
      ASSERT_EQ(PartOf(plan, *parent), Part::kHealer) << index;
      ASSERT_EQ((index - *parent) % plan.holders(), 0) << index;
      ASSERT_LT(hops[index] = hops[*parent] + 1, 99) << index;
      ASSERT_LE(++served[*parent], 2) << index;
    }
  }
  EXPECT_EQ(from_holders, std::min(plan.holders(), HoldersAfter(plan, 1) - HoldersAfter(plan, 0)));
  for (uint32_t index = 0; index < plan.members(); ++index) {
    ASSERT_EQ(PassesOn(plan, index), served[index]) << index;
  }
}

TEST(HealRoutes, FormShallowTreesBelowTheHoldersAtEverySize) {
  for (const uint32_t holders : {1, 2, 3, 7, 100}) {
    for (uint32_t healers = 0; healers <= 70; ++healers) {
      ExpectSoundRoutes(PlanOf(holders, healers % 3, healers, healers % 4));
    }
    for (const uint32_t healers : {1023U, 1056U, 1057U, 4000U, kMaxReplicas - holders - 4}) {
      ExpectSoundRoutes(PlanOf(holders, 2, healers, 2));
    }
  }
}

TEST(HealRoutes, AtAStartOfSixteenEveryLinkCarriesOneCopy) {
  const v1::Plan plan = PlanOf(1, 0, 15, 0);
  for (uint32_t index = 2; index < 16; ++index) EXPECT_EQ(PassedOnBy(plan, index), index - 1);
}

TEST(HealRoutes, AJoinerFetchesFromEveryOtherContributorUpToALimit) {
  EXPECT_THAT(MoreDonors(PlanOf(4, 1, 1, 0), JoinerOf(5, 2)), ElementsAre(3, 0, 1));
  EXPECT_THAT(MoreDonors(PlanOf(2, 0, 3, 1), JoinerOf(5, 1)), ElementsAre(0));
  const std::vector<uint32_t> many = MoreDonors(PlanOf(1000, 0, 1, 0), JoinerOf(1000, 995));
  EXPECT_EQ(std::set(many.begin(), many.end()).size(), kMaxDonors - 1);
  EXPECT_THAT(many, testing::Each(testing::AllOf(testing::Lt(1000), testing::Ne(995))));
}

TEST(HealRoutes, OneThatIsPassedTheStateLeavesTheHoldersAlone) {
  EXPECT_THAT(MoreDonors(PlanOf(2, 0, 3, 0), JoinerOf(4, 0)), IsEmpty());
}

TEST(HealRoutes, WithoutChunksEachJoinerHasOneHolder) {
  v1::Plan plan = PlanOf(2, 0, 5, 0);
  plan.set_chunks(false);
  for (uint32_t index = 2; index < plan.members(); ++index) {
    EXPECT_FALSE(PassedOnBy(plan, index));
    EXPECT_FALSE(PassesOn(plan, index));
    EXPECT_THAT(MoreDonors(plan, JoinerOf(index, 0)), IsEmpty());
  }
}

}  // namespace
}  // namespace lightship::protocol
