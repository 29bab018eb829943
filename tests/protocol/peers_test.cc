#include "lib/protocol/common/peers.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

v1::Quorum SharedQuorum(const v1::Member& member, RankRange ranks) {
  v1::Quorum quorum;
  quorum.set_ranks(member.ranks_size());
  quorum.set_first_rank(ranks.first);
  quorum.add_lane()->set_addresses(PackAddresses(member, ranks));
  for (const RankRange range : WithNeighbours(ranks, member.ranks_size())) {
    v1::Peer& siblings = *quorum.add_siblings();
    siblings.set_index(range.first);
    siblings.set_addresses(PackAddresses(member, range));
  }
  return quorum;
}

// Addresses of any length, of which some are alike, some equal, and some the start of another.
v1::Member DrawMember(std::mt19937& random, uint32_t ranks) {
  v1::Member member;
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    const size_t length = random() % 4 == 0 ? random() % (kMaxAddressBytes - 2) : 9;
    member.add_ranks()->set_address(absl::StrCat(std::string(length, 'h'), random() % 12));
  }
  return member;
}

TEST(PackedAddresses, AnyRangeIsAsIfPackedByItself) {
  std::mt19937 random(2);
  const v1::Member member = DrawMember(random, 40);
  const PackedAddresses packed(member);
  for (uint32_t first = 0; first < 40; ++first) {
    for (uint32_t end = first + 1; end <= 40; ++end) {
      ASSERT_EQ(packed.Of({first, end}), PackAddresses(member, {first, end}))
          << first << " " << end;
    }
  }
}

TEST(SharedQuorum, NoFieldOfAMemberIsNewToIt) {
  EXPECT_EQ(v1::Member::descriptor()->field_count(), 11)
      << "copy the new field in DescribeMember in quorums.cc, and then correct this number";
}

TEST(SharedQuorum, GivesEachRankJustItsNeighboursAddresses) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const uint32_t size = 1 + random() % (trial % 2 == 0 ? 40 : 300);
    const v1::Member member = DrawMember(random, size);
    const uint32_t first = random() % size;
    const RankRange ranks{
        first, first + 1 + static_cast<uint32_t>(random() % std::min(size - first, 20U))};
    const v1::Quorum shared = SharedQuorum(member, ranks);
    std::set<uint32_t> needed;
    for (uint32_t rank = ranks.first; rank < ranks.end; ++rank) {
      const v1::Quorum own = QuorumOfRank(shared, rank, size).value_or(v1::Quorum());
      ASSERT_EQ(own.lane_size(), 1);
      EXPECT_EQ(own.lane(0).address(), member.ranks(static_cast<int>(rank)).address());
      std::vector<uint32_t> others;
      for (const v1::Peer& sibling : own.siblings()) {
        EXPECT_EQ(sibling.address(), member.ranks(static_cast<int>(sibling.index())).address());
        needed.insert(sibling.index());
        if (sibling.index() != rank) others.push_back(sibling.index());
      }
      EXPECT_EQ(others, Neighbours(rank, size));
    }
    size_t sent = 0;
    for (const RankRange range : WithNeighbours(ranks, size)) sent += range.end - range.first;
    EXPECT_EQ(sent, needed.size());
  }
}

TEST(SharedQuorum, IsRefusedIfItIsForOthersOrCutShort) {
  std::mt19937 random(2);
  const v1::Quorum whole = SharedQuorum(DrawMember(random, 100), {8, 16});
  EXPECT_TRUE(QuorumOfRank(whole, 15, 100));
  EXPECT_FALSE(QuorumOfRank(whole, 7, 100));
  EXPECT_FALSE(QuorumOfRank(whole, 16, 100));
  EXPECT_FALSE(QuorumOfRank(whole, 15, 101));
  v1::Quorum cut = whole;
  for (std::string& bytes = *cut.mutable_lane(0)->mutable_addresses(); !bytes.empty();) {
    bytes.pop_back();
    EXPECT_FALSE(QuorumOfRank(cut, 15, 100));
  }
}

}  // namespace
}  // namespace lightship::protocol
