// What steps, vetoes and changes of members cost on a GPU, in things that can be counted.

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>

#include "client/src/step_loop.h"
#include "lib/collective/gloo/frame.h"
#include "lib/collective/gpu_call.h"
#include "tests/collective/reference.h"
#include "tests/nccl/ranks.h"
#include "tests/nccl/raw_communicator.h"
#include "tests/support/status_matchers.h"

namespace lightship::test {
namespace {

std::atomic<int64_t> frames_sent = 0;

}  // namespace
}  // namespace lightship::test

// Stands in for the C library's, to count the frames that the hosts' collectives send.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  if (message->msg_iovlen > 0 && message->msg_iov[0].iov_len == lightship::collective::kFrameSize &&
      std::memcmp(message->msg_iov[0].iov_base, "LSC", 3) == 0) {
    ++lightship::test::frames_sent;
  }
  return syscall(SYS_sendmsg, socket, message, flags);
}

namespace lightship::test {
namespace {

// Gradients that each fill a bucket, and are of different sizes.
struct Gradients {
  Gradients(Rank& rank, int count) : sync(rank.manager(), {.bucket_bytes = 4}) {
    for (int i = 0; i < count; ++i) {
      arrays.emplace_back(Values(DataType::kFloat32, 10 + i, {1}), true);
      sync.Add(std::to_string(i), arrays.back().tensor());
    }
  }

  std::vector<Array> arrays;
  GradientSync sync;
};

TEST(NcclCost, ASteadyStepHasOneExchangeOneWaitNoAllocationAndOneOrder) {
  NEEDS_STAND_IN();
  RunRanks({.options = {.ranks_per_replica = 2}}, [](Rank& rank) {
    constexpr int kBuckets = 12;
    constexpr int kSteps = 10;
    Manager& manager = rank.manager();
    Gradients gradients(rank, kBuckets);
    rank.Assemble(2, gradients.sync);
    // As fully_shard's is, this one is launched between the buckets.
    collective::cuda::NcclId id{};
    if (manager.rank() == 0) id = RawCommunicator::MakeId();
    Require(manager.replica_group().Broadcast({id.bytes, sizeof(id), DataType::kUInt8}).Wait());
    RawCommunicator foreign(id, manager.rank(), 2);
    const auto step = [&] {
      rank.Begin();
      for (int i = 0; i < kBuckets; ++i) {
        foreign.Allreduce();
        foreign.Settle();
        const int64_t launched = ReadControl("collectives");
        gradients.sync.Ready(std::to_string(i));
        ASSERT_EQ(ReadControl("collectives"), launched + 1) << "Ready should have launched it";
      }
      ASSERT_TRUE(Require(gradients.sync.CommitOnStream(ComputeStream().handle())));
    };
    for (int i = 0; i < 3; ++i) {
      rank.Begin();
      gradients.sync.Ready("0");
      ASSERT_TRUE(Require(gradients.sync.Commit()));
    }
    // How many events are in use at once depends on timing, so the pool gets plenty.
    {
      std::vector<collective::cuda::Event> events;
      while (events.size() < 4 * kBuckets) events.push_back(Require(TheGpu().Mark(nullptr)));
    }
    const int64_t frames = frames_sent;
    const int64_t waits = ReadControl("host_waits");
    const int64_t allocations = ReadControl("allocations");
    SetControl("launch_order", 0);
    for (int i = 0; i < kSteps; ++i) step();
    // The weight inside the replica, and the totals across the lane.
    EXPECT_EQ(frames_sent - frames, 2 * kSteps);
    EXPECT_EQ(ReadControl("host_waits") - waits, kSteps);
    EXPECT_EQ(ReadControl("allocations"), allocations);
    for (ProcessGroup* group : {&rank.lane(), &manager.replica_group()}) {
      std::array<int64_t, 1> first = {ReadControl("launch_order")};
      Require(group->Broadcast(Tensor(first)).Wait());
      EXPECT_EQ(first[0], ReadControl("launch_order"));
    }
    for (Array& array : gradients.arrays) {
      EXPECT_TRUE(array.Settled().Read() ==
                  Values(DataType::kFloat32, array.tensor().count(), {1}));
    }
    rank.Meet("the end", 2);
  });
}

TEST(NcclCost, ReadyDoesNotWaitForTheGpu) {
  RunRanks({}, [](Rank& rank) {
    Gradients gradients(rank, 3);
    rank.Assemble(2, gradients.sync);
    rank.Begin();
    {
      const StreamBlocker blocker;
      for (const char* name : {"0", "1", "2"}) gradients.sync.Ready(name);
    }
    EXPECT_TRUE(Require(gradients.sync.Commit()));
  });
}

TEST(NcclCost, ACollectiveThatItsCallerLaunchesIsOrderedByStreamAndStillChecked) {
  RunRanks({}, [](Rank& rank) {
    const auto launch = [&](const Array& array) {
      collective::Collective call = {.kind = collective::Kind::kAllreduce,
                                     .input = array.tensor(),
                                     .output = array.tensor(),
                                     .op = ReduceOp::kAverage,
                                     .launch = collective::LaunchBy::kCaller};
      const Work work =
          Require(client::StepLoop::Of(rank.manager()).Submit(protocol::Group::kLane, call));
      return std::pair(work, call.gpu_call);
    };
    rank.Begin();
    Array data(InputOf(DataType::kFloat32, rank.replica, 100), true);
    EXPECT_TRUE(launch(data).second->Precede(ComputeStream().handle()));
    EXPECT_TRUE(data.Settled().Read() ==
                Reduced(2, DataType::kFloat32, ReduceOp::kAverage, 0, 100));
    ASSERT_TRUE(rank.Commit());

    rank.Begin();
    const Array odd({DataType::kFloat32, rank.replica == 0 ? 8U : 4U}, true);
    EXPECT_FALSE(launch(odd).first.Wait().ok());
    EXPECT_FALSE(rank.Commit());
    rank.Begin();
    EXPECT_OK(launch(data).first.Wait());
    EXPECT_TRUE(rank.Commit());
  });
}

// The idle replica launches its buckets only after the collective, which the other has yet to
// reach when it waits for its whole GPU.
TEST(NcclCost, BucketsWaitForTheCommitWhereAnEarlyOneCouldDeadlock) {
  NEEDS_STAND_IN();
  RunRanks({.options = {.global_batches = 1}}, [](Rank& rank) {
    Gradients gradients(rank, 1);
    Array loss({DataType::kFloat32, 1, {1}}, true);
    for (int step = 0; step < 6; ++step) {
      rank.Begin();
      const int64_t launched = ReadControl("collectives");
      if (!gradients.sync.batches().empty()) gradients.sync.Ready("0");
      EXPECT_EQ(ReadControl("collectives"), launched);
      Require(rank.lane().Allreduce(loss.tensor()).Wait());
      ASSERT_TRUE(Require(gradients.sync.Commit()));
    }
    EXPECT_TRUE(loss.Read() == Values(DataType::kFloat32, 1, {64}));
  });
}

TEST(NcclCost, AVetoMakesANewCommunicatorOnlyIfAKernelWasLeftWaiting) {
  RunRanks({.replicas = 3}, [](Rank& rank) {
    Gradients gradients(rank, 2);
    rank.Assemble(3, gradients.sync);
    const auto veto = [&](const std::string& place, int buckets) {
      rank.Begin();
      for (int i = 0; i < buckets; ++i) gradients.sync.Ready(std::to_string(i));
      rank.Meet(place, 3);
      if (rank.replica == 1) rank.manager().ReportError("not finite");
      // A rank that went on to launch more would be ahead of the one that vetoed.
      EXPECT_FALSE(rank.lane().Barrier().Wait().ok());
      EXPECT_FALSE(Require(gradients.sync.Commit()));
      rank.Assemble(3, gradients.sync);
    };
    const int64_t before = ReadControl("communicators");
    veto("before any bucket", 0);
    veto("after all buckets", 2);
    EXPECT_EQ(ReadControl("communicators"), before);
    veto("in between", rank.replica == 2 ? 1 : 2);
    EXPECT_EQ(ReadControl("communicators") - before, OnRealGpu() ? 0 : 1);
  });
}

TEST(NcclCost, TheSetUpAndTheAbortRunBesideTheForwardPass) {
  NEEDS_STAND_IN();
  const RankSetup setup = {.replicas = 3, .options = {.min_replicas = 2}};
  RunRanks(setup, [](Rank& rank) {
    Gradients gradients(rank, 1);
    rank.Assemble(3, gradients.sync);
    const int64_t ready = ReadControl("ready_communicators");
    if (rank.replica == 2) {
      rank.manager().RequestDrain();
    } else {
      SetControl("abort_hangs");
    }
    while (Require(rank.manager().StartStep()) && rank.lane().size() == 3) {
      ASSERT_TRUE(Require(gradients.sync.Commit()));
    }
    if (rank.replica == 2) return;
    // The step has begun although the abort is not over, and no collective is needed to go on.
    SetControl("abort_hangs", 0);
    Await("a new communicator", [&] { return ReadControl("ready_communicators") == ready + 1; });
    EXPECT_TRUE(Require(gradients.sync.Commit()));
  });
}

// The fourth replica stands for the third after its restart.
class KillAndRejoin : public testing::TestWithParam<HealMode> {};
INSTANTIATE_TEST_SUITE_P(, KillAndRejoin,
                         testing::Values(HealMode::kBlocking, HealMode::kOverlapped,
                                         HealMode::kRolling));

TEST_P(KillAndRejoin, MakeTwoCommunicatorsThoughEachTakesLong) {
  const RankSetup setup = {.replicas = 4,
                           .options = {.min_replicas = 2, .heal = GetParam()},
                           .endings = {{2, {-SIGKILL, ""}}}};
  RunRanks(setup, [](Rank& rank) {
    SetControl("init_ms", 300);
    SetControl("abort_ms", 200);
    if (rank.replica == 3) rank.AwaitAnnouncement("alone");
    Array weights(InputOf(DataType::kFloat32, rank.replica / 3, 1 << 18), true);
    rank.manager().RegisterState("weights", weights.tensor());
    Gradients gradients(rank, 2);
    rank.Assemble(3, gradients.sync);
    if (rank.replica == 3) {
      EXPECT_TRUE(weights.Read() == InputOf(DataType::kFloat32, 0, 1 << 18));
      EXPECT_EQ(ReadControl("communicators"), OnRealGpu() ? 0 : 1);
    } else {
      const int64_t before = ReadControl("communicators");
      rank.Begin();
      gradients.sync.Ready("0");
      rank.Meet("launched", 3);
      if (rank.replica == 2) raise(SIGKILL);
      EXPECT_TRUE(Require(gradients.sync.Commit()));
      rank.Announce("alone");
      rank.Assemble(3, gradients.sync);
      EXPECT_EQ(ReadControl("communicators") - before, OnRealGpu() ? 0 : 2);
    }
  });
}

}  // namespace
}  // namespace lightship::test
