#include "lib/protocol/lighthouse/pace.h"

#include <gmock/gmock.h>

#include "lib/protocol/common/ledger.h"
#include "tests/simulator/random.h"

namespace lightship::protocol {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

// Replicas whose steps are only numbers.
struct Runners {
  Runners(size_t count, uint32_t batches, uint64_t seed = 1)
      : batch_ms(count, 10),
        shares(EvenShares(batches, count)),
        paces(count),
        total(batches),
        random(seed) {}

  // A bell curve around 1, with a standard deviation of `jitter`.
  double Noise() {
    double sum = -6;
    for (int i = 0; i < 12; ++i) sum += random.Below(1000) / 999.0;
    return std::max(1 + jitter * sum, 0.05);
  }

  void Run(int steps) {
    for (int step = 0; step < steps; ++step) {
      std::vector<Timing> timings;
      std::vector<const Pace*> all;
      for (size_t i = 0; i < paces.size(); ++i) {
        const double ms = (fixed_ms + shares[i] * batch_ms[i]) * Noise();
        timings.push_back({&paces[i], shares[i], Duration(static_cast<int64_t>(ms * 1e6))});
        all.push_back(&paces[i]);
      }
      for (const size_t index : CompareStep(timings)) findings.push_back(index);
      if (!balance || ++steps_with_shares < Pace::kLeastSteps || !CanImprove(all, shares)) continue;
      shares = BestShares(all, shares, total);
      ASSERT_FALSE(CanImprove(all, shares));
      steps_with_shares = 0;
      ++changes;
    }
  }

  std::vector<double> batch_ms;
  std::vector<uint32_t> shares;
  std::vector<Pace> paces;
  uint32_t total;
  sim::Random random;
  double fixed_ms = 0;
  double jitter = 0;
  bool balance = false;

  std::vector<size_t> findings;  // Who became slow or recovered.
  int changes = 0;
  size_t steps_with_shares = 0;
};

TEST(Paces, TenThousandStepsOfJitterNameNobodyAndMoveNoBatch) {
  for (const size_t count : {2, 3, 4, 8}) {
    Runners job(count, 40, /*seed=*/count);
    job.jitter = 0.2;
    job.balance = true;
    job.Run(10'000);
    EXPECT_THAT(job.findings, IsEmpty()) << count;
    EXPECT_EQ(job.changes, 0) << count;
  }
}

TEST(Paces, ASlowReplicaIsNamedOnceAndItsShareSettlesDespiteJitter) {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    Runners job(4, 40, seed);
    job.jitter = 0.2;
    job.balance = true;
    job.Run(100);
    job.batch_ms[2] = 30;
    job.Run(20);
    EXPECT_THAT(job.findings, ElementsAre(2)) << seed;
    job.Run(1000);
    EXPECT_THAT(job.findings, ElementsAre(2)) << seed;
    EXPECT_LE(job.changes, 3) << seed;
    EXPECT_EQ(job.shares[2], 4) << seed;
    EXPECT_THAT(job.shares, Each(testing::Le(13))) << seed;
  }
}

TEST(Paces, AReplicaNearTheLineIsNotNamedAgainAndAgain) {
  Runners job(4, 40);
  job.jitter = 0.05;
  job.batch_ms[0] = 15;
  job.Run(5000);
  EXPECT_LE(job.findings.size(), 1);
}

TEST(Paces, ShortSpellsAndWhatSlowsAllAreNotFindings) {
  Runners job(3, 30);
  job.balance = true;
  for (int spell = 0; spell < 20; ++spell) {
    job.Run(20);
    job.batch_ms[0] *= 50;
    job.Run(5);
    job.batch_ms.assign(3, spell % 2 == 0 ? 100 : 10);
  }
  EXPECT_THAT(job.findings, IsEmpty());
  EXPECT_EQ(job.changes, 0);
}

TEST(Paces, FixedWorkDoesNotMakeASmallerEvenShareLookSlow) {
  Runners job(3, 5);
  job.fixed_ms = 500;
  job.balance = true;
  job.Run(100);
  EXPECT_THAT(job.findings, IsEmpty());
  EXPECT_EQ(job.changes, 0);
}

TEST(Paces, SharesSettleAndRecoverWithFixedWork) {
  Runners job(2, 40);
  job.fixed_ms = 200;
  job.balance = true;
  job.batch_ms[1] = 30;
  job.Run(200);
  EXPECT_NEAR(job.shares[1], 10, 2);
  const int changes = job.changes;
  job.Run(1000);
  EXPECT_EQ(job.changes, changes);
  job.batch_ms[1] = 10;
  job.Run(200);
  EXPECT_NEAR(job.shares[1], 20, 2);
  EXPECT_THAT(job.findings, ElementsAre(1, 1));
}

TEST(Paces, ADifferenceOfAMillisecondIsIgnored) {
  Runners job(2, 2);
  job.batch_ms = {0.1, 1.1};
  job.Run(100);
  EXPECT_THAT(job.findings, IsEmpty());
}

TEST(Paces, EveryReplicaKeepsABatchIfThereAreEnough) {
  for (const uint32_t total : {2, 3, 30}) {
    Runners job(3, total);
    job.balance = true;
    job.batch_ms[0] = 10'000;
    job.Run(100);
    EXPECT_THAT(job.shares, ElementsAre(1, total / 2, (total - 1) / 2));
  }
}

TEST(Paces, OneOfManyGetsItsShareBack) {
  Runners job(50, 500);
  job.balance = true;
  job.batch_ms[7] = 50;
  job.Run(20);
  EXPECT_EQ(job.shares[7], 2);
  job.batch_ms[7] = 10;
  job.Run(20);
  EXPECT_THAT(job.shares, Each(10));
}

}  // namespace
}  // namespace lightship::protocol
