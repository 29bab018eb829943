#include "client/src/state/sweep.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <vector>

#include "client/src/state/catch_up.h"

namespace lightship::client {
namespace {

std::vector<std::vector<uint32_t>> TensorsOf(const std::vector<Unit>& units) {
  std::vector<std::vector<uint32_t>> tensors;
  for (const Unit& unit : units) {
    tensors.emplace_back();
    for (const Strand& strand : unit) tensors.back().push_back(strand.tensor);
  }
  return tensors;
}

TEST(SweepOrder, IsCountersThenParametersWithTheirStateThenTheRest) {
  const std::vector<Unit> units = UnitsAsUpdated({{0, 0, 8000, "", 2000},
                                                  {0, 1, 4000, "w", 4000},
                                                  {0, 2, 8000, "w", 8000},
                                                  {0, 3, 4, "w", 4},
                                                  {0, 4, 16'000, "", 2000},
                                                  {0, 5, 300, "w", 300},
                                                  {0, 6, 8000, "v", 8000}});
  EXPECT_EQ(TensorsOf(units), (std::vector<std::vector<uint32_t>>{{3}, {6}, {2, 1, 5}, {4, 0}}));
}

TEST(SweepOrder, GivesTheSameElementsOfWeightsAndMomentsTogether) {
  Sweep sweep(UnitsAsUpdated({{0, 0, 1 << 20, "w"}, {1, 0, 2 << 20, "w"}}), {});
  for (int i = 0; i < 3; ++i) {
    const Chunks chunks = sweep.Take(1, 1).value().chunks;
    ASSERT_EQ(chunks.size(), 2);
    EXPECT_EQ(chunks[0].offset, 2 * chunks[1].offset);
    EXPECT_EQ(chunks[0].bytes, 2 * chunks[1].bytes);
  }
}

// Workers take, finish and give back batches in any order. Now and then the sweep is dropped, and
// another goes on from where it had finished.
TEST(SweepAtRandom, SettlesEveryByteBeforeThePlaceThatItReports) {
  for (unsigned seed = 1; seed <= 200; ++seed) {
    std::minstd_rand random(seed);
    std::vector<Strand> strands;
    std::vector<std::vector<bool>> settled;
    for (uint32_t i = 0, count = 1 + random() % (seed % 50 == 0 ? 1500 : 6); i < count; ++i) {
      const uint64_t sizes[] = {4, 1000, 2000, 1 + random() % (count > 6 ? 9000 : 300'000)};
      const uint64_t bytes = sizes[random() % 4];
      strands.push_back({0, i, bytes, random() % 2 == 0 ? "w" : "", bytes});
      settled.emplace_back(bytes);
    }
    const bool apart = seed % 3 == 0;
    const std::vector<Unit> units = apart ? UnitsApart(strands) : UnitsAsUpdated(strands);
    const auto settle = [&](const Chunk& chunk) {
      ASSERT_LE(chunk.offset + chunk.bytes, settled[chunk.tensor].size());
      std::fill_n(settled[chunk.tensor].begin() + chunk.offset, chunk.bytes, true);
    };
    std::optional<Sweep> sweep(std::in_place, units, Sweep::Place());
    std::vector<Sweep::Batch> out;
    while (!sweep->done()) {
      if (auto batch = sweep->Take(1 + random() % 600'000, 1 + random() % 50'000)) {
        ASSERT_THAT(batch->chunks, testing::SizeIs(testing::Le(kMaxChunksPerRequest)));
        for (const Chunk& chunk : batch->chunks) {
          ASSERT_TRUE(chunk.bytes > 0 && chunk.bytes <= kMaxChunkBytes) << seed;
          ASSERT_TRUE(!apart || chunk.offset % kBlockBytes == 0) << seed;
        }
        out.push_back(*std::move(batch));
        if (random() % 2 == 0) continue;
      }
      std::swap(out[random() % out.size()], out.back());
      Sweep::Batch batch = std::move(out.back());
      out.pop_back();
      if (random() % 40 == 0) {
        sweep.emplace(units, sweep->finished_up_to());
        out.clear();
      } else if (random() % 8 == 0) {
        sweep->GiveBack(std::move(batch));
      } else {
        Chunks differing;
        for (const Chunk& chunk : batch.chunks) {
          const bool known = settled[chunk.tensor][chunk.offset + chunk.bytes - 1];
          !batch.differs && !known && random() % 2 == 0 ? differing.push_back(chunk)
                                                        : settle(chunk);
        }
        sweep->Finish(batch, std::move(differing));
      }
    }
    uint64_t total = 0;
    for (const std::vector<bool>& bytes : settled) {
      ASSERT_EQ(std::ranges::count(bytes, false), 0) << seed;
      total += bytes.size();
    }
    EXPECT_EQ(sweep->total_bytes(), total);
  }
}

// A sweep over 1,000 bytes that takes `rounds` rounds, and fetches `bytes` in each.
void SweepIn(CatchUp& catch_up, uint64_t rounds, uint64_t bytes) {
  for (uint64_t round = 1; round <= rounds; ++round) {
    ASSERT_FALSE(catch_up.caught_up());
    const uint64_t before = 1000 * round / rounds;
    catch_up.OnRound({round == rounds, {0, before}, before, 1000, bytes});
  }
}

TEST(CatchingUp, EndsWithASweepThatFindsNoMoreThanFitsInAStep) {
  CatchUp catch_up;
  SweepIn(catch_up, 10, 100);
  SweepIn(catch_up, 5, 100);
  SweepIn(catch_up, 2, 30);
  EXPECT_TRUE(catch_up.caught_up());
}

TEST(CatchingUp, EndsWhenNothingStaysCurrent) {
  CatchUp catch_up;
  SweepIn(catch_up, 10, 100);
  SweepIn(catch_up, 10, 99);
  EXPECT_TRUE(catch_up.caught_up());
}

TEST(CatchingUp, EndsWhenTheStepsLeaveTheLinkNoTime) {
  CatchUp catch_up;
  catch_up.OnRound({false, {0, 100}, 100, 1000, 100});
  EXPECT_EQ(catch_up.done_bytes(), 100);
  int rounds = 0;
  for (; !catch_up.caught_up() && rounds < 1000; ++rounds) catch_up.OnRound({});
  EXPECT_EQ(rounds, 50);
  EXPECT_EQ(catch_up.place(), (Sweep::Place{0, 100}));
}

}  // namespace
}  // namespace lightship::client
