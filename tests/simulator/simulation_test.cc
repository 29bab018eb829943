#include <gtest/gtest.h>

#include "tests/simulator/sweep.h"

namespace lightship::sim {
namespace {

constexpr uint64_t kShards = 4;
constexpr uint64_t kSeedsPerShard = 5000;

class Simulation : public testing::TestWithParam<uint64_t> {};

TEST_P(Simulation, KeepsEveryPromiseOnEveryPath) {
  const auto reached = ExpectPromisesKept(1 + GetParam() * kSeedsPerShard, kSeedsPerShard);
  if (HasFailure()) return;
  for (size_t path = 0; path < reached.size(); ++path) {
    EXPECT_TRUE(reached[path]) << "no seed reached: " << kPathNames[path];
  }
}

INSTANTIATE_TEST_SUITE_P(Shard, Simulation, testing::Range<uint64_t>(0, kShards));

}  // namespace
}  // namespace lightship::sim
