// NCCL's and CUDA's ways of going wrong, and the caller's.

#include <csignal>
#include <cstdlib>
#include <fstream>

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
    EXPECT_EQ(ReadControl("open_communicators"), 0);
    ExpectARefusalAndThenACommit(rank, "enough");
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
    // A real abort waits for the whole device.
    if (OnRealGpu()) blocker.reset();
    EXPECT_TRUE(!work.Wait().ok() || OnRealGpu());
    blocker.reset();
    ExpectARefusalAndThenACommit(rank, "enough");
  });
}

TEST(NcclCancel, WithOneGroupStuckAndAnotherWaiting) {
  NEEDS_STAND_IN();
  RunRanks({}, [](Rank& rank) {
    Array gradient = Term(rank);
    GradientSync sync(rank.manager());
    sync.Add("gradient", gradient.tensor());
    rank.Begin();
    ExpectASum(rank);
    SetControl("stall");
    sync.Ready("gradient");
    AwaitAKernel();
    Array data = Term(rank);
    const Work work = rank.lane().Allreduce(data.tensor());
    rank.Meet("waiting", 2);
    rank.manager().ReportError("enough");
    EXPECT_FALSE(work.Wait().ok());
    EXPECT_FALSE(Require(sync.Commit()));
    EXPECT_EQ(ReadControl("open_communicators"), 0);
  });
}

TEST(NcclFault, AnErrorOnOneRankReachesAllThoughItsAbortWaitsForThem) {
  NEEDS_STAND_IN();
  RunRanks({.replicas = 3}, [](Rank& rank) {
    rank.Begin();
    if (rank.replica == 1) SetControl("fail_next");
    EXPECT_FALSE(rank.lane().Allreduce(Term(rank).tensor()).Wait().ok());
    ExpectARefusalAndThenACommit(rank, "ncclAllReduce failed: a remote error");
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

TEST(NcclFault, AnAbortThatHangsEndsTheProcessAndTheRestGoOn) {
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
      rank.manager().ReportError("enough");
    }
    do {
      EXPECT_FALSE(rank.Commit());
      rank.Begin();
    } while (rank.lane().size() == 3);
    ExpectASum(rank);
    EXPECT_TRUE(rank.Commit());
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

TEST(NcclVersion, AReplicaWithAnotherLeavesAndTheJobGoesOn) {
  NEEDS_STAND_IN();
  RunRanks({.options = {.min_replicas = 1}}, [](Rank& rank) {
    if (rank.replica == 1) {
      SetControl("version", 22703);
      rank.AwaitAnnouncement("training");
    } else {
      rank.Begin();
      ASSERT_TRUE(rank.Commit());
      rank.Announce("training");
    }
    rank.Assemble(2);
    EXPECT_FALSE(rank.lane().Allreduce(Term(rank).tensor()).Wait().ok());
    if (rank.replica == 1) {
      EXPECT_THAT(rank.manager().ShouldCommit(),
                  Fails(StatusCode::kFailedPrecondition,
                        "this rank has NCCL 2.27.3 but the group's first has 2.28.9"));
      return;
    }
    for (; rank.lane().size() == 2; rank.Begin()) EXPECT_FALSE(rank.Commit());
    ExpectASum(rank);
    EXPECT_TRUE(rank.Commit());
  });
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
