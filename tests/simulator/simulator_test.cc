#include <gtest/gtest.h>

#include <sstream>
#include <string>

#include "tests/simulator/sweep.h"

namespace lightship::sim {
namespace {

std::string TraceOf(uint64_t seed) {
  std::ostringstream trace;
  Simulate(seed, &trace);
  return trace.str();
}

// Few enough to run under the sanitizers.
TEST(Simulator, KeepsEveryPromiseOnAFewSeeds) { EXPECT_TRUE(ExpectPromisesKept(1, 200).any()); }

TEST(Simulator, ReplaysASeedExactly) {
  for (uint64_t seed = 1; seed <= 5; ++seed) {
    const std::string trace = TraceOf(seed);
    EXPECT_TRUE(trace == TraceOf(seed)) << "seed " << seed;
    EXPECT_FALSE(trace == TraceOf(seed + 1)) << "seed " << seed;
  }
}

TEST(Simulator, GivesEachSeedAFingerprintOfItsOwn) {
  const auto fingerprint_of = [](uint64_t seed) {
    Fingerprint fingerprint;
    Simulate(seed, nullptr, &fingerprint);
    return fingerprint.value();
  };
  EXPECT_EQ(fingerprint_of(1), fingerprint_of(1));
  EXPECT_NE(fingerprint_of(1), fingerprint_of(2));
}

TEST(Simulator, RunsTheSameWithAndWithoutATrace) {
  for (uint64_t seed = 1; seed <= 10; ++seed) {
    std::ostringstream trace;
    EXPECT_EQ(Simulate(seed, &trace).reached, Simulate(seed).reached) << "seed " << seed;
  }
}

}  // namespace
}  // namespace lightship::sim
