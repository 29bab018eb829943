// NCCL's and CUDA's ways of going wrong, and the caller's.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>

#include "lib/collective/cuda/room.h"
#include "tests/collective/reference.h"
#include "tests/nccl/ranks.h"
#include "tests/nccl/stand_in/controls.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

Array Term(Rank& rank) { return {InputOf(DataType::kFloat32, rank.lane().rank(), 100), true}; }

void ExpectASum(Rank& rank) {
  Array data = Term(rank);
  Require(rank.lane().Allreduce(data.tensor()).Wait());
  EXPECT_TRUE(data.Read() ==
              Reduced(rank.lane().size(), DataType::kFloat32, ReduceOp::kSum, 0, 100));
}

void ExpectARefusalAndThenACommit(Rank& rank, const std::string& reason) {
  EXPECT_FALSE(rank.Commit());
  EXPECT_THAT(rank.manager().last_error(), HasSubstr(reason));
  for (const char* control : {"stall", "stall_init", "memory_full"}) SetControl(control, 0);
  rank.Begin();
  ExpectASum(rank);
  EXPECT_TRUE(rank.Commit()) << rank.manager().last_error();
}

void AwaitAKernel() {
  Await("a kernel", [] { return ReadControl("running_collectives") > 0; });
}

TEST(NcclCancel, WhileConnecting) {
  NEEDS_STAND_IN();
  RunRanks({}, [](Rank& rank) {
    rank.Begin();
    if (rank.replica == 1) SetControl("stall_init");
    Array data = Term(rank);
    const Work work = rank.lane().Allreduce(data.tensor());
    Await("a communicator", [] { return ReadControl("communicators") == 1; });
    rank.Meet("connecting", 2);
    if (rank.replica == 1) rank.manager().ReportError("enough");
    EXPECT_FALSE(work.Wait().ok());
    ExpectARefusalAndThenACommit(rank, "enough");
    EXPECT_EQ(ReadControl("communicators"), 1) << "the set-up should have gone on";
  });
}

TEST(NcclCancel, WhileTheCallersStreamIsBusy) {
  RunRanks({}, [](Rank& rank) {
    rank.Begin();
    ExpectASum(rank);
    Array data = Term(rank);
    std::optional<StreamBlocker> blocker(std::in_place);
    const Work work = rank.lane().Allreduce(data.tensor());
    EXPECT_EQ(work.WaitFor(absl::Milliseconds(50)), std::nullopt);
    rank.Meet("waiting", 2);
    rank.manager().ReportError("enough");
    // The kernel is queued, so the GPU has the tensor until the stream has moved on.
    blocker.reset();
    EXPECT_FALSE(work.Wait().ok());
    ExpectARefusalAndThenACommit(rank, "enough");
  });
}

TEST(NcclCancel, WithOneGroupStuckAndAnotherWaiting) {
  NEEDS_STAND_IN();
  const Options options = {.ranks_per_replica = 2, .heartbeat_timeout = absl::Seconds(3)};
  RunRanks({.options = options}, [](Rank& rank) {
    Array gradient = Term(rank);
    GradientSync sync(rank.manager());
    sync.Add("gradient", gradient.tensor());
    rank.Assemble(2, sync);
    rank.Begin();
    SetControl("stall");
    sync.Ready("gradient");
    AwaitAKernel();
    Array data = Term(rank);
    const Work work = rank.manager().replica_group().Allreduce(data.tensor());
    rank.Meet("waiting", 2);
    rank.manager().ReportError("enough");
    Await("the abort", [] { return ReadControl("aborts") > 0; });
    SetControl("stall", 0);
    EXPECT_FALSE(Require(sync.Commit()));
    rank.Assemble(2, sync);
  });
}

TEST(NcclFault, AnErrorOnOneRankReachesAllThoughItsAbortWaitsForThem) {
  NEEDS_STAND_IN();
  RunRanks({.replicas = 3}, [](Rank& rank) {
    rank.Begin();
    if (rank.replica == 1) SetControl("fail_next");
    EXPECT_FALSE(rank.lane().Allreduce(Term(rank).tensor()).Wait().ok());
    ExpectARefusalAndThenACommit(rank, "a remote error");
  });
}

// Between steps, where no vote would catch it.
TEST(NcclFault, WrongDataFromAPeersAbortIsNeverASuccess) {
  NEEDS_STAND_IN();
  RunRanks({.replicas = 3}, [](Rank& rank) {
    rank.Begin();
    ExpectASum(rank);
    ASSERT_TRUE(rank.Commit());
    const bool quits = rank.lane().rank() == 1;
    SetControl("abort_alone");
    SetControl("peer_loss", stand_in::kWrongData);
    if (quits) SetControl("stall");
    Array data = Term(rank);
    const Work work = rank.lane().Allreduce(data.tensor());
    AwaitAKernel();
    rank.Meet("running", 3);
    if (quits) {
      // The lighthouse knows nothing yet, so it cancels nobody.
      SetControl("desert");
    } else {
      Await("wrong data", [] { return ReadControl("wrong_results") > 0; });
      EXPECT_EQ(work.WaitFor(absl::Milliseconds(100)), std::nullopt);
    }
    rank.Meet("checked", 3);
    if (quits) rank.manager().Close();
    EXPECT_FALSE(work.Wait().ok());
  });
}

TEST(NcclFault, AnAbortThatHangsEndsAProcessWhoseTrainerIsStuckAndTheRestGoOn) {
  NEEDS_STAND_IN();
  const RankSetup setup = {
      .replicas = 3,
      .options = {.min_replicas = 2},
      .endings = {{2, {70, "c/0: NCCL has not aborted within 300 ms (abort_timeout)"}}}};
  RunRanks(setup, [](Rank& rank) {
    if (rank.replica == 2) rank.options.abort_timeout = absl::Milliseconds(300);
    rank.Assemble(3);
    ExpectASum(rank);
    rank.Meet("summed", 3);
    if (rank.replica == 2) {
      SetControl("abort_hangs");
      SetControl("fail_next");
    }
    const Array data = Term(rank);
    EXPECT_FALSE(rank.lane().Allreduce(data.tensor()).Wait().ok());
    if (rank.replica == 2) pause();
    do {
      EXPECT_FALSE(rank.Commit());
      rank.Begin();
    } while (rank.lane().size() == 3);
    ExpectASum(rank);
    EXPECT_TRUE(rank.Commit());
  });
}

// The third replica stands for a restart of one of the others.
TEST(NcclFault, WhenAllAbortsHangTheStateIsHandedOnBeforeTheProcessesExit) {
  NEEDS_STAND_IN();
  const std::pair<int, std::string> ending = {70, "has not aborted within 1 s"};
  const RankSetup setup = {
      .replicas = 3,
      .options = {.min_replicas = 1, .max_replicas = 2, .abort_timeout = absl::Seconds(1)},
      .endings = {{0, ending}, {1, ending}}};
  RunRanks(setup, [](Rank& rank) {
    Array weights(InputOf(DataType::kFloat32, rank.replica / 2, 1000), true);
    if (rank.replica == 2) rank.AwaitAnnouncement("training");
    rank.manager().RegisterState("weights", weights.tensor());
    if (rank.replica == 2) {
      rank.Announce("spare");
      rank.Begin();
      EXPECT_GT(rank.manager().step(), 0);
      EXPECT_TRUE(weights.Read() == InputOf(DataType::kFloat32, 0, 1000));
      return;
    }
    rank.Assemble(2);
    ExpectASum(rank);
    ASSERT_TRUE(rank.Commit());
    rank.Begin();
    rank.Meet("summed", 2);
    rank.Announce("training");
    rank.AwaitAnnouncement("spare");
    SetControl("abort_hangs");
    SetControl("fail_next");
    const Array data = Term(rank);
    EXPECT_FALSE(rank.lane().Allreduce(data.tensor()).Wait().ok());
    do {
      rank.Commit();
    } while (Require(rank.manager().StartStep()));
    ASSERT_EQ(rank.manager().outcome(), Outcome::kDrained);
    rank.manager().Close();
  });
}

// Only the healthy replicas hear of anything from NCCL, or nobody does.
class DeadFabric : public testing::TestWithParam<stand_in::PeerLoss> {};
INSTANTIATE_TEST_SUITE_P(, DeadFabric, testing::Values(stand_in::kRemoteError, stand_in::kHang));

TEST_P(DeadFabric, PutsOutTheReplicaThatItIsDeadForAndNoOther) {
  NEEDS_STAND_IN();
  const RankSetup setup = {.replicas = 3,
                           .options = {.min_replicas = 1, .straggler_timeout = absl::Seconds(6)},
                           .endings = {{1, {-SIGKILL, ""}}}};
  RunRanks(setup, [](Rank& rank) {
    rank.Assemble(3);
    ExpectASum(rank);
    std::array<int32_t, 1> pid = {rank.replica == 1 ? getpid() : 0};
    Require(rank.lane().Allreduce(Tensor(pid)).Wait());
    ASSERT_TRUE(rank.Commit());
    SetControl(rank.replica == 1 ? "fabric_down" : "peer_loss",
               rank.replica == 1 ? 1 : int64_t{GetParam()});
    do {
      rank.Begin();
      rank.lane().Allreduce(Term(rank).tensor()).Wait().IgnoreError();
    } while (!rank.Commit());
    EXPECT_EQ(rank.lane().size(), 2);
    rank.Announce(absl::StrCat("committed ", rank.replica));
    rank.AwaitAnnouncement(absl::StrCat("committed ", 2 - rank.replica));
    if (rank.replica == 0) kill(pid[0], SIGKILL);
  });
}

TEST(NcclFault, AFrozenPeerIsDroppedAndRejoinsWhenThawed) {
  const Options options = {.min_replicas = 1, .heartbeat_timeout = absl::Seconds(3)};
  RunRanks({.options = options}, [](Rank& rank) {
    SetControl("abort_alone");
    rank.Assemble(2);
    std::array<int32_t, 1> pid = {rank.replica == 1 ? getpid() : 0};
    Require(rank.lane().Allreduce(Tensor(pid)).Wait());
    ExpectASum(rank);
    // A real GPU cannot be stalled, so queue more collectives than it can finish in time.
    Array data(Values(DataType::kFloat32, 1 << 20), true);
    if (rank.replica == 1) SetControl("stall");
    Work last;
    for (int i = 0; i < 1000; ++i) last = rank.lane().Allreduce(data.tensor());
    if (rank.replica == 1) {
      if (!OnRealGpu()) AwaitAKernel();
      raise(SIGSTOP);
    }
    EXPECT_FALSE(last.Wait().ok());
    EXPECT_FALSE(rank.Commit());
    SetControl("stall", 0);
    if (rank.replica == 0) {
      rank.Begin();
      EXPECT_EQ(rank.lane().size(), 1);
      EXPECT_TRUE(rank.Commit());
      kill(pid[0], SIGCONT);
    }
    rank.Assemble(2);
    ExpectASum(rank);
    EXPECT_TRUE(rank.Commit());
  });
}

TEST(NcclFault, ADrainedReplicaThatLingersHoldsUpNobodysAbort) {
  RunRanks({.options = {.min_replicas = 1}}, [](Rank& rank) {
    rank.Assemble(2);
    ExpectASum(rank);
    if (rank.replica == 1) rank.manager().RequestDrain();
    do {
      EXPECT_TRUE(rank.Commit());
    } while (Require(rank.manager().StartStep()) && rank.lane().size() == 2);
    rank.replica == 0 ? rank.Announce("alone") : rank.AwaitAnnouncement("alone");
  });
}

// The second replica joins later, and is refused.
void ExpectTheJoinerToLeave(Rank& rank, const std::string& error) {
  if (rank.replica == 1) {
    rank.AwaitAnnouncement("training");
  } else {
    rank.Begin();
    ASSERT_TRUE(rank.Commit());
    rank.Announce("training");
  }
  rank.Assemble(2);
  EXPECT_FALSE(rank.lane().Allreduce(Term(rank).tensor()).Wait().ok());
  if (rank.replica == 1) {
    EXPECT_THAT(rank.manager().ShouldCommit(), Fails(StatusCode::kFailedPrecondition, error));
    return;
  }
  for (; rank.lane().size() == 2; rank.Begin()) EXPECT_FALSE(rank.Commit());
  ExpectASum(rank);
  EXPECT_TRUE(rank.Commit());
}

TEST(NcclVersion, AReplicaWithAnotherLeavesAndTheJobGoesOn) {
  NEEDS_STAND_IN();
  RunRanks({.options = {.min_replicas = 1}}, [](Rank& rank) {
    if (rank.replica == 1) SetControl("version", 22703);
    ExpectTheJoinerToLeave(rank, "this rank has NCCL 2.27.3 but the group's first has 2.28.9");
  });
}

TEST(GpuMistake, ASecondReplicaOnOneGpuLeavesAndTheJobGoesOn) {
  RunRanks({.options = {.min_replicas = 1}, .environment = {{"NCCL_HOSTID", "one"}}},
           [](Rank& rank) { ExpectTheJoinerToLeave(rank, "set backend to gloo"); });
}

TEST(NcclVersion, OneThatIsTooOldIsRefusedAtConnect) {
  NEEDS_STAND_IN();
  RunRanks({.replicas = 1, .environment = {{"LIGHTSHIP_BACKEND", " NCCL\n"}}}, [](Rank& rank) {
    SetControl("version", 22105);
    EXPECT_THAT(Manager::Connect(rank.options),
                Fails(StatusCode::kFailedPrecondition, "NCCL 2.21.5 is too old"));
  });
}

TEST(NcclVersion, OnlyGlooDoesWithoutTheLibrary) {
  NEEDS_STAND_IN();
  const TempDir folder;
  std::ofstream(folder.path() + "/libnccl.so.2") << "not a library";
  const Environment broken = {{"TEST_WITHOUT_NCCL", "1"}, {"LD_LIBRARY_PATH", folder.path()}};
  RunRanks({.environment = broken}, [](Rank& rank) {
    rank.options.job = absl::StrCat("job", rank.replica);
    rank.options.min_replicas = 1;
    if (rank.replica == 0) rank.options.backend = Backend::kGloo;
    rank.Begin();
    if (rank.replica == 0) return ExpectASum(rank);
    const auto missing = Fails(StatusCode::kFailedPrecondition, "or set backend to gloo");
    EXPECT_THAT(rank.lane().Allreduce(Term(rank).tensor()).Wait(), missing);
    EXPECT_THAT(rank.manager().ShouldCommit(), missing);
  });
}

TEST(GpuFault, ARuinedContextTakesTheRankOutOfTheJob) {
  NEEDS_STAND_IN();
  RunRanks({.options = {.min_replicas = 1}}, [](Rank& rank) {
    rank.Assemble(2);
    ExpectASum(rank);
    Array data = Term(rank);
    data.Settled();
    rank.Meet("summed", 2);
    if (rank.replica == 1) SetControl("device_fault");
    EXPECT_FALSE(rank.lane().Allreduce(data.tensor()).Wait().ok());
    if (rank.replica == 1) {
      EXPECT_THAT(rank.manager().ShouldCommit(),
                  Fails(StatusCode::kInternal, "only a new process"));
      return;
    }
    for (; rank.lane().size() == 2; rank.Begin()) EXPECT_FALSE(rank.Commit());
    ExpectASum(rank);
    EXPECT_TRUE(rank.Commit());
  });
}

TEST(GpuFault, AFullMemoryRefusesOnlyTheStep) {
  NEEDS_STAND_IN();
  RunRanks({}, [](Rank& rank) {
    rank.Begin();
    Array data({DataType::kFloat16, 10}, true);
    if (rank.replica == 1) SetControl("memory_full");
    EXPECT_FALSE(rank.lane().Allreduce(data.tensor(), ReduceOp::kAverage).Wait().ok());
    ExpectARefusalAndThenACommit(rank, "out of memory");
  });
}

// As PyTorch's does after a backward pass, a cache has taken all the memory that was free.
void FillTheCache() {
  SetControl("memory_bytes", 1 << 30);
  SetControl("cached_bytes", 1 << 30);
}

TEST(GpuFault, BucketsAndNcclGetMemoryBackFromAGreedyCache) {
  NEEDS_STAND_IN();
  RunRanks({}, [](Rank& rank) {
    collective::cuda::SetEmptyCache([] { return SetControl("cached_bytes", 0), true; });
    Array gradient(InputOf(DataType::kFloat32, rank.replica, 100), true);
    GradientSync sync(rank.manager());
    SetControl("stall_init");
    sync.Add("gradient", gradient.tensor());
    FillTheCache();
    ASSERT_OK(sync.Reserve());
    rank.Begin();
    if (rank.replica == 1) SetControl("nccl_bytes", 1 << 20);
    FillTheCache();
    SetControl("stall_init", 0);
    EXPECT_TRUE(Require(sync.Commit()));
    EXPECT_TRUE(gradient.Read() == Reduced(2, DataType::kFloat32, ReduceOp::kAverage, 0, 100));
    EXPECT_EQ(ReadControl("cached_bytes") == 0, rank.replica == 1);
  });
}

TEST(GpuFault, ALackOfMemoryForTheBucketsIsNotForGood) {
  NEEDS_STAND_IN();
  RunRanks({.replicas = 1}, [](Rank& rank) {
    Array gradient = Term(rank);
    GradientSync sync(rank.manager());
    sync.Add("gradient", gradient.tensor());
    FillTheCache();
    rank.Begin();
    EXPECT_THAT(sync.Commit(), Fails(StatusCode::kResourceExhausted, "cannot make a bucket"));
    SetControl("cached_bytes", 0);
    rank.Begin();
    EXPECT_TRUE(Require(sync.Commit()));
  });
}

TEST(GpuFault, OurThreadsLeaveAnotherThreadsCaptureOfAGraphAlone) {
  NEEDS_STAND_IN();
  RunRanks({}, [](Rank& rank) {
    rank.Begin();
    SetControl("other_capture");
    ExpectASum(rank);
    EXPECT_TRUE(rank.Commit());
  });
}

TEST(GpuMistake, BucketsThatDifferNeverReachNccl) {
  RunRanks({.options = {.min_replicas = 1}}, [](Rank& rank) {
    rank.Assemble(2);
    const bool primary = rank.manager().is_primary();
    Array gradient({DataType::kFloat32, primary ? 8U : 4U, {1}}, true);
    GradientSync sync(rank.manager());
    sync.Add("gradient", gradient.tensor());
    if (primary) {
      EXPECT_TRUE(Require(sync.Commit()));
      EXPECT_TRUE(gradient.Read() == Values(DataType::kFloat32, 8, {1}));
    } else {
      EXPECT_THAT(sync.Commit(), Fails(StatusCode::kFailedPrecondition, "not laid out alike"));
      EXPECT_EQ(ReadControl("collectives"), 0);
    }
  });
}

TEST(GpuMistake, AHostTensorAgainstOneOnAGpuIsAMismatchUnderNccl) {
  RunRanks({}, [](Rank& rank) {
    rank.Begin();
    const Array data({DataType::kFloat32, 8}, rank.replica == 0);
    EXPECT_FALSE(rank.lane().Allreduce(data.tensor()).Wait().ok());
    ExpectARefusalAndThenACommit(rank, "allreduce sum, 8 x fp32, by NCCL");
  });
}

TEST(GpuMistake, UnderGlooItIsNone) {
  RunRanks({.options = {.backend = Backend::kGloo}}, [](Rank& rank) {
    rank.Begin();
    Array data({DataType::kFloat32, 8, {rank.replica + 1.0}}, rank.replica == 0);
    EXPECT_OK(rank.lane().Allreduce(data.tensor()).Wait());
    EXPECT_TRUE(data.Read() == Values(DataType::kFloat32, 8, {3}));
    EXPECT_TRUE(rank.Commit());
  });
}

TEST(GpuMistake, TensorsThatCannotBeUsedAreRefused) {
  RunRanks({.replicas = 1}, [](Rank& rank) {
    rank.Begin();
    ExpectASum(rank);
    const auto expect_refusal = [&](const Work& work, const char* text) {
      EXPECT_THAT(work.Wait(), Fails(StatusCode::kInvalidArgument, text));
    };
    const auto allreduce = [&](void* data, int gpu, void* stream = nullptr) {
      return rank.lane().Allreduce(
          {data, 1, DataType::kFloat32, {Device::Kind::kCuda, gpu}, stream});
    };
    std::vector<float> host(100);
    const Array data = Term(rank);
    void* const memory = data.tensor().data();
    expect_refusal(allreduce(host.data(), 0), "its memory is on none");
    expect_refusal(allreduce(memory, 99), "there is no GPU 99");
    expect_refusal(allreduce(memory, 0, reinterpret_cast<void*>(2)), "cudaStreamPerThread");
    expect_refusal(rank.lane().Allgather(Tensor(host), data.tensor()),
                   "the output is on the host but the input is on GPU 0");
    if (OnRealGpu()) return;
    expect_refusal(allreduce(memory, 1), "its memory is on GPU 0");
    const auto other = Require(TheGpu(1).shared_stream().Allocate(4));
    expect_refusal(allreduce(other.get(), 1), "run one rank for each GPU");
    SetControl("capturing");
    expect_refusal(allreduce(memory, 0), "CUDA graph");
  });
}

}  // namespace
}  // namespace lightship::test
