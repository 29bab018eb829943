// What a rank reports of its state's hashes, and which names a lighthouse reads from that.

#include "lib/protocol/rank/state_hashes.h"

#include <gmock/gmock.h>

#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/state_sketch.h"
#include "tests/protocol/story.h"

namespace lightship::protocol {
namespace {

using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::IsEmpty;
using ::testing::IsSubsetOf;
using ::testing::Not;

std::vector<v1::StateHash> ManyHashes(size_t count) {
  std::vector<v1::StateHash> hashes(count);
  for (size_t i = 0; i < count; ++i) {
    hashes[i].set_name(
        absl::StrCat("model.decoder.mixture.experts.", i, ".", std::string(i % 40, 'w')));
    hashes[i].set_hash(i);
  }
  return hashes;
}

HashList ReportOf(std::vector<v1::StateHash> hashes, bool may_sketch = true) {
  HashList report;
  StateHashes(std::move(hashes), {}, may_sketch).CopyTo(report);
  return report;
}

TEST(StateHashes, CombineAsThoseOfTheFirstRelease) {
  const std::map<size_t, uint64_t> released = {
      {3, 0x9183386a195b7c20},
      {8192, 0x90b1be4a1858268d},
      {8193, 0xb7177fc1eb52bffa},
      {20000, 0xe35bf4fa635a738a},
  };
  for (const auto& [count, combined] : released) {
    for (const bool may_sketch : {false, true}) {
      EXPECT_EQ(StateHashes(ManyHashes(count), {}, may_sketch).combined(), combined) << count;
    }
  }
}

TEST(StateHashes, AreListedAndFoldedForTheFirstRelease) {
  std::vector<v1::StateHash> hashes = ManyHashes(10'000);
  const HashList before = ReportOf(hashes, /*may_sketch=*/false);
  EXPECT_EQ(before.size(), kMaxStateHashes);
  hashes[5].set_hash(0);
  hashes[9000].set_hash(0);
  EXPECT_THAT(DifferenceOf(before, ReportOf(hashes, /*may_sketch=*/false)).names,
              ElementsAre(hashes[5].name(), "the state that comes last by name"));
}

TEST(StateSketch, IsSmallAndNamesOneOfAHundredThousand) {
  std::vector<v1::StateHash> hashes = ManyHashes(100'000);
  v1::Join join;
  *join.mutable_hashes() = ReportOf(hashes);
  EXPECT_LT(join.ByteSizeLong(), 100'000);
  EXPECT_TRUE(DifferenceOf(join.hashes(), join.hashes()).empty());
  hashes[87'654].set_hash(0);
  const StateDifference difference = DifferenceOf(join.hashes(), ReportOf(hashes));
  EXPECT_THAT(difference.names, ElementsAre(hashes[87'654].name()));
  EXPECT_FALSE(difference.has_others);
}

TEST(StateSketch, NamesAllOfAFewAndOnlyTrueOnesOfMany) {
  const std::vector<v1::StateHash> hashes = ManyHashes(10'000);
  const HashList before = ReportOf(hashes);
  std::minstd_rand random(1);
  for (const size_t count : {2, 3, 4, 6, 10, 17, 100, 1000, 10'000}) {
    std::vector<v1::StateHash> changed = hashes;
    std::set<std::string> names;
    while (names.size() < count) {
      v1::StateHash& hash = changed[random() % changed.size()];
      hash.set_hash(hash.hash() + 1);
      names.insert(hash.name());
    }
    const StateDifference difference = DifferenceOf(before, ReportOf(changed));
    EXPECT_THAT(difference.names, Not(IsEmpty())) << count;
    EXPECT_THAT(difference.names, IsSubsetOf(names)) << count;
    EXPECT_EQ(difference.has_others, difference.names.size() < count) << count;
    if (count <= 10) {
      EXPECT_THAT(difference.names, ElementsAreArray(names));
    }
  }
}

TEST(StateSketch, NamesWhatOneSideLacksEvenIfThatSendsAList) {
  std::vector<v1::StateHash> hashes = ManyHashes(kMaxStateHashes + 1);
  const HashList sketch = ReportOf(hashes);
  const std::string first = hashes.front().name();
  hashes.erase(hashes.begin());
  const HashList list = ReportOf(hashes);
  ASSERT_TRUE(IsSketch(sketch) && !IsSketch(list));
  EXPECT_THAT(DifferenceOf(sketch, list).names, ElementsAre(first));
  EXPECT_THAT(DifferenceOf(list, sketch).names, ElementsAre(first));
}

TEST(StateSketch, SpellsNamesAsAMessageQuotesThem) {
  const std::map<std::string, std::string> spellings = {
      {"größe", "größe"},
      {std::string("a\0b", 3), "a\\x00b"},
      {std::string(200, 'x'), std::string(200, 'x')},
      {std::string(1000, 'x'), std::string(197, 'x') + "..."}};
  std::vector<v1::StateHash> hashes = ManyHashes(kMaxStateHashes + 1);
  for (const auto& [name, spelling] : spellings) {
    hashes[0].set_name(name);
    const HashList before = ReportOf(hashes);
    hashes[0].set_hash(hashes[0].hash() + 1);
    EXPECT_THAT(DifferenceOf(before, ReportOf(hashes)).names, ElementsAre(spelling));
  }
}

TEST(StateSketch, OfRandomNumbersNamesNothing) {
  HashList noise = SketchOf({});
  std::mt19937_64 random(1);
  for (v1::StateHash& entry : noise) entry.set_hash(random());
  const StateDifference difference = DifferenceOf(noise, SketchOf({}));
  EXPECT_THAT(difference.names, IsEmpty());
  EXPECT_TRUE(difference.has_others);
}

class ManyHashesOfARank : public sim::Story {
 protected:
  // What a copy of the replica's rank sends when a lighthouse asks for its hashes.
  HashList AskFor(const std::string& replica) {
    Rank rank = trainer(replica).rank();
    rank.StartAudit(ManyHashes(kMaxStateHashes + 1));
    v1::LighthouseMessage message;
    message.mutable_pulse()->mutable_audit()->set_step(rank.position().step());
    message.mutable_pulse()->mutable_audit()->set_wants_hashes(true);
    rank.OnMessage(message, world_.now());
    return rank.TakeEffects().messages.back().report().audit().hashes();
  }
};

TEST_F(ManyHashesOfARank, AreASketchUntilAReleasedTrainerJoins) {
  Train({"a", "b"});
  EXPECT_TRUE(IsSketch(AskFor("a")));
  spec().joining.chunks = false;
  Start({"c"});
  RunUntilCommitBy({"a", "b", "c"});
  EXPECT_EQ(AskFor("a").size(), kMaxStateHashes);
}

}  // namespace
}  // namespace lightship::protocol
