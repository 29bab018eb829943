// What a job of many ranks costs the lighthouse, counted in messages and bytes.

#include <algorithm>

#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/peers.h"
#include "tests/server/puppet_job.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using protocol::Send;
using testing::HasSubstr;

class LargeJob : public testing::Test {
 protected:
  PuppetJob& Start(uint32_t replicas, uint32_t ranks) {
    job_.reset();
    store_ = Require(server::OpenStore("memory:"));
    return job_.emplace(*store_, replicas, ranks);
  }

  std::shared_ptr<server::Store> store_;
  std::optional<PuppetJob> job_;
};

TEST_F(LargeJob, AReplicasDeathCancelsEachOfItsRanksOnce) {
  PuppetJob& job = Start(4, 1024);
  job.Vote(0);
  job.KillLastReplica();
  size_t cancelled = 0;
  for (const Send& send : job.TakeSends()) {
    if (send.message.cancel().replica_group()) cancelled += send.to.size();
  }
  EXPECT_EQ(cancelled, 1023);
}

TEST_F(LargeJob, AChangeOfQuorumTakesOneMessageForEachNodeAndFewBytesForEachRank) {
  for (const uint32_t ranks : {8, 128, 1024}) {
    PuppetJob& job = Start(9, ranks);
    job.KillLastReplica();
    job.TakeSends();
    job.Join();
    const std::vector<Send> sends = job.TakeSends();
    EXPECT_EQ(sends.size(), ranks) << "8 replicas are left, and a node has 8 ranks";
    size_t bytes = 0;
    for (const Send& send : sends) {
      bytes += send.message.ByteSizeLong();
      const uint32_t rank = (static_cast<uint32_t>(send.to.back()) - 1) % ranks;
      const auto own = protocol::QuorumOfRank(send.message.quorum(), rank, ranks);
      ASSERT_TRUE(own.has_value());
      EXPECT_LE(own.value_or(v1::Quorum()).siblings_size(), 20);
    }
    EXPECT_LT(bytes / (8 * ranks), 250) << ranks;
  }
}

TEST_F(LargeJob, AMergedVoteCountsEachRanksMetricOnceHoweverOftenItIsRepeated) {
  PuppetJob& job = Start(2, 16);
  const auto fill = [](v1::Report& report, uint32_t replica, uint32_t rank) {
    v1::Metric& metric = *report.mutable_vote()->add_metrics();
    metric.set_name("tokens");
    metric.set_op(v1::Metric::OP_SUM);
    metric.set_value(100 * replica + rank);
    metric.set_weight(rank);
  };
  job.Vote(0, [&](v1::Report& report, uint32_t replica, uint32_t rank) {
    replica == 0 ? fill(report, replica, rank) : report.clear_vote();
  });
  job.Vote(0, fill);
  ASSERT_EQ(job.verdict().metrics_size(), 1);
  EXPECT_EQ(job.verdict().metrics(0).value(), 1600 + 2 * 120);
  EXPECT_EQ(job.verdict().metrics(0).weight(), 2 * 120);
}

TEST_F(LargeJob, AnAuditFindsOneWrongHashInAMergedVote) {
  PuppetJob& job = Start(3, 16);
  for (const uint64_t round : {0, 1, 2}) {
    job.Vote(round, [&](v1::Report& report, uint32_t replica, uint32_t rank) {
      report.mutable_vote()->set_state_hash(round == 2 && replica == 1 && rank == 13 ? 99 : rank);
    });
  }
  EXPECT_EQ(job.verdict().commits(), 2);
  EXPECT_THAT(job.verdict().ending().diverged(), testing::ElementsAre("pretraining-replica-1"));
}

TEST_F(LargeJob, RanksThatRanOtherCollectivesAreNotHiddenByTheirSiblings) {
  PuppetJob& job = Start(3, 16);
  job.Vote(0, [](v1::Report& report, uint32_t replica, uint32_t rank) {
    report.mutable_lane()->set_digest(replica == 0 && rank >= 13 ? 1 : 2);
  });
  EXPECT_THAT(job.verdict().ending().cause().text(), HasSubstr("-0/13 voted after"));
}

TEST_F(LargeJob, ItsRecordHasAFewBytesForEachRankAndAFailoverCostsNoAbort) {
  PuppetJob& job = Start(9, 1024);
  job.Vote(0);
  EXPECT_LT(job.stored().size(), 9 * 1024 * 4);
  EXPECT_THAT(Require(protocol::DecodeJobRecord(job.stored())).secret(), testing::IsEmpty());
  job.FailOver();
  job.Vote(1);
  EXPECT_EQ(job.verdict().commits(), 2);
  EXPECT_FALSE(job.verdict().has_ending());

  job.KillLastReplica();
  job.TakeSends();
  job.Join();
  const v1::Quorum next = job.TakeSends().at(0).message.quorum();
  EXPECT_THAT(
      protocol::QuorumOfRank(next, next.first_rank(), 1024).value_or(next).lane(0).address(),
      testing::StartsWith("10.128."));
}

TEST_F(LargeJob, ANewLighthouseTakesNoOtherProcessForAMember) {
  PuppetJob& job = Start(9, 1024);
  job.Vote(0);
  job.FailOver([](v1::Hello& hello) {
    v1::Endpoint& endpoint = *hello.mutable_endpoint();
    if (endpoint.incarnation() == 5000) endpoint.set_birth(endpoint.birth() - 1);
  });
  const std::vector<Send> sends = job.TakeSends();
  const auto refused =
      std::ranges::find_if(sends, [](const Send& send) { return send.message.has_dismissal(); });
  ASSERT_NE(refused, sends.end());
  EXPECT_THAT(refused->to, testing::ElementsAre(protocol::SessionId{5000}));
}

}  // namespace
}  // namespace lightship::test
