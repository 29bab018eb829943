// A replica so large that its ranks learn only some of their siblings.

#include <vector>

#include "server/sidecar/server.h"
#include "tests/client/fixture.h"

namespace lightship::test {
namespace {

using LargeReplica = WithLighthouse;

TEST_F(LargeReplica, RunsEveryKindOfCollectiveBehindASidecar) {
  constexpr int kRanks = 37;
  constexpr int kSum = kRanks * (kRanks - 1) / 2;
  const auto sidecar = Require(server::SidecarServer::Start({.lighthouse = lighthouse_.address()}));
  Team team(1,
            Patient(sidecar->address(), {.ranks_per_replica = kRanks, .drain_on_sigterm = false}));
  team.Run([&](Manager& manager, int) {
    Begin(manager);
    ProcessGroup& group = manager.replica_group();
    const auto rank = static_cast<float>(manager.rank());
    for (const size_t count : {1, 5000}) {
      std::vector<float> part(count, rank);
      std::vector<float> whole(count * kRanks);
      EXPECT_OK(group.Allgather(Tensor(whole), Tensor(part)).Wait());
      EXPECT_EQ(whole[count * 20], 20);
      EXPECT_OK(group.ReduceScatter(Tensor(part), Tensor(whole)).Wait());
      EXPECT_EQ(part.back(), rank * kRanks);
      EXPECT_OK(group.Allreduce(Tensor(part)).Wait());
      EXPECT_EQ(part.back(), kSum * kRanks);
      part.assign(count, rank);
      EXPECT_OK(group.Broadcast(Tensor(part), 11).Wait());
      EXPECT_EQ(part.back(), 11);
    }
    Commit(manager);
  });
}

}  // namespace
}  // namespace lightship::test
