#include "lib/protocol/common/ledger.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "tests/simulator/random.h"

namespace lightship::protocol {
namespace {

using testing::ElementsAre;
using Batches = std::vector<uint64_t>;

v1::Ledger MakeLedger(uint64_t next, const Batches& returned = {}) {
  v1::Ledger ledger;
  ledger.set_next(next);
  ledger.mutable_returned()->Add(returned.begin(), returned.end());
  return ledger;
}

v1::Settings PerReplica(uint32_t batches) {
  v1::Settings settings;
  settings.set_batches_per_replica(batches);
  return settings;
}

v1::Settings Global(uint32_t batches) {
  v1::Settings settings;
  settings.set_global_batches(batches);
  return settings;
}

struct Epoch {
  Epoch(const v1::Settings& settings, const v1::Ledger& ledger, const std::vector<Batches>& held)
      : members(held.size()) {
    *plan.mutable_ledger() = ledger;
    AssignBatches(settings, held, plan, members);
  }

  std::vector<Batches> Round(uint64_t round) const {
    std::vector<Batches> shares;
    shares.reserve(members.size());
    for (const v1::Member& member : members) shares.push_back(BatchesOf(plan, member, round));
    return shares;
  }

  v1::Plan plan;
  std::vector<v1::Member> members;
};

TEST(Ledger, AdvancesThroughReturnedIndicesFirst) {
  EXPECT_EQ(Advance(MakeLedger(10, {3, 7}), 1).DebugString(), MakeLedger(10, {7}).DebugString());
  EXPECT_EQ(Advance(MakeLedger(10, {3, 7}), 5).DebugString(), MakeLedger(13, {}).DebugString());
}

TEST(Ledger, DealsRunsOfIndicesThatFollowFromTheRound) {
  const Epoch epoch(PerReplica(2), MakeLedger(10), {{}, {}});
  EXPECT_THAT(epoch.Round(0), ElementsAre(Batches{10, 11}, Batches{12, 13}));
  EXPECT_THAT(epoch.Round(1000), ElementsAre(Batches{4010, 4011}, Batches{4012, 4013}));
  EXPECT_EQ(LedgerAfter(epoch.plan, 0).next(), 10);
  EXPECT_EQ(LedgerAfter(epoch.plan, 1001).next(), 4014);
}

TEST(Ledger, HandsOutALostReplicasIndicesAfterTheRetry) {
  const Epoch epoch(PerReplica(2), MakeLedger(0), {{0, 1}, {4, 5}});
  EXPECT_THAT(epoch.Round(0), ElementsAre(Batches{0, 1}, Batches{4, 5}));
  EXPECT_THAT(epoch.Round(1), ElementsAre(Batches{2, 3}, Batches{6, 7}));
}

TEST(Ledger, MakesUpAGlobalBatchInTheRetry) {
  const Epoch epoch(Global(6), MakeLedger(6), {{6, 7}, {10, 11}});
  EXPECT_THAT(epoch.Round(0), ElementsAre(Batches{6, 7, 8}, Batches{9, 10, 11}));
  EXPECT_TRUE(epoch.members[0].kept() && epoch.members[1].kept());
}

TEST(Ledger, LeavesSomeWithoutBatchesWhenThereAreTooFew) {
  const Epoch epoch(Global(2), MakeLedger(0), {{}, {}, {}});
  EXPECT_THAT(epoch.Round(1), ElementsAre(Batches{2}, Batches{3}, Batches{}));
}

TEST(Ledger, RefusesClaimsThatAreUsedTakenRepeatedOrOutOfReach) {
  const Epoch epoch(PerReplica(2), MakeLedger(10),
                    {{12, 13}, {9, 10}, {13, 14}, {15, 15}, {16, uint64_t{1} << 40}, {17}});
  for (size_t i = 0; i < epoch.members.size(); ++i) EXPECT_EQ(epoch.members[i].kept(), i == 0) << i;
  EXPECT_EQ(LedgerAfter(epoch.plan, 1).DebugString(), MakeLedger(22, {}).DebugString());
}

// Replicas come and go between epochs, and return with whatever they last held.
class RandomLineage {
 public:
  explicit RandomLineage(uint64_t seed)
      : random_(seed),
        settings_(random_.Percent(50) ? PerReplica(random_.Between(1, 3))
                                      : Global(random_.Between(1, 9))) {}

  void RunEpoch() {
    std::vector<int> quorum;
    std::vector<Batches> held;
    for (int replica = 0; replica < 5; ++replica) {
      if (replica > 0 && random_.Percent(40)) continue;
      quorum.push_back(replica);
      held.push_back(held_[replica]);
    }
    const Epoch epoch(settings_, ledger_, held);
    for (size_t i = 0; i < held.size(); ++i) {
      if (epoch.members[i].kept()) {
        EXPECT_THAT(epoch.Round(0)[i], testing::IsSupersetOf(held[i]));
      }
    }
    // The first replica is in every epoch, and so always a survivor.
    EXPECT_EQ(epoch.members[0].kept(), !held[0].empty());

    const int commits = random_.Between(0, 3);
    for (int round = 0; round < commits; ++round) Commit(epoch.Round(round));
    ledger_ = LedgerAfter(epoch.plan, commits);
    for (size_t i = 0; i < quorum.size(); ++i) held_[quorum[i]] = epoch.Round(commits)[i];
    CheckLedger();
  }

 private:
  void Commit(const std::vector<Batches>& shares) {
    const size_t before = used_.size();
    for (const Batches& share : shares) {
      for (const uint64_t batch : share) EXPECT_TRUE(used_.insert(batch).second) << batch;
    }
    const uint32_t global = settings_.global_batches();
    EXPECT_EQ(used_.size() - before,
              global > 0 ? global : settings_.batches_per_replica() * shares.size());
    if (global > 0) {
      EXPECT_EQ(*used_.rbegin() + 1, used_.size());
    }
  }

  void CheckLedger() const {
    Batches unused;
    for (uint64_t batch = 0; batch < ledger_.next(); ++batch) {
      if (!used_.contains(batch)) unused.push_back(batch);
    }
    EXPECT_EQ(unused, Batches(ledger_.returned().begin(), ledger_.returned().end()));
    EXPECT_EQ(used_.size() + unused.size(), ledger_.next());
  }

  sim::Random random_;
  v1::Settings settings_;
  v1::Ledger ledger_;
  std::map<int, Batches> held_;
  std::set<uint64_t> used_;
};

TEST(Ledger, UsesEachIndexOnceWhoeverComesAndGoes) {
  for (uint64_t seed = 1; seed <= 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomLineage lineage(seed);
    for (int epoch = 0; epoch < 20; ++epoch) lineage.RunEpoch();
  }
}

}  // namespace
}  // namespace lightship::protocol
