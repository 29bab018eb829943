// libnccl.so.2, at its least forgiving. Its kernels run one at a time in the order of their launch,
// so ranks that launch in different orders deadlock, and an abort waits for all of them.

#include <chrono>
#include <cstring>
#include <deque>
#include <thread>
#include <utility>

#include "lib/base/mutex.h"
#include "tests/nccl/stand_in/device.h"
#include "tests/nccl/stand_in/exchange.h"

using lightship::collective::cuda::NcclResult;

struct ncclComm {
  ncclComm(int rank, int size) : rank(rank), size(size), exchange(rank, size, aborted) {}

  const int rank;
  const int size;
  const int gpu = lightship::stand_in::CurrentGpu();
  const std::thread::id owner = std::this_thread::get_id();
  std::atomic<bool> aborted = false;
  std::atomic<NcclResult> state = NcclResult::kInProgress;
  lightship::stand_in::Exchange exchange;
  std::thread connecting;
  // A collective is launched only once its caller has asked for the state twice.
  std::function<void()> launch;
  CUstream_st* launch_on = nullptr;
  int polls = 0;
};

namespace lightship::stand_in {
namespace {

using collective::cuda::NcclConfig;
using collective::cuda::NcclId;
using collective::cuda::NcclOp;
using collective::cuda::NcclType;
using Kind = NcclCall::Kind;

std::atomic<uint64_t> launched = 0;
std::atomic<uint64_t> ended = 0;

template <typename Condition>
void SpinUntil(Condition condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

ncclComm& Usable(ncclComm* comm) {
  Enforce(comm != nullptr, "a null communicator was used");
  Enforce(!comm->aborted, "a communicator was used after its abort");
  Enforce(comm->owner == std::this_thread::get_id(), "two threads used one communicator");
  return *comm;
}

// An aborted kernel ends as any other does, and leaves rubbish.
void Kernel(ncclComm& comm, const NcclCall& call, const std::byte* input, std::byte* output,
            size_t bytes) {
  std::optional<std::vector<std::byte>> result;
  if (StandInGet("fail_next") != 0) {
    StandInSet("fail_next", 0);
    comm.state = NcclResult::kRemoteError;
  } else {
    SpinUntil([&] {
      if (StandInGet("desert") != 0) comm.exchange.HangUp();
      return comm.aborted || StandInGet("stall") == 0;
    });
    result = comm.exchange.Run(call, input);
  }
  if (result) {
    const size_t offset = call.kind == Kind::kReduceScatter ? comm.rank * bytes : 0;
    std::memcpy(output, result->data() + offset, bytes);
    return;
  }
  const int64_t loss = StandInGet("peer_loss");
  if (loss == kRemoteError) comm.state = NcclResult::kRemoteError;
  if (loss == kWrongData) {
    comm.exchange.HangUp();
    Count("wrong_results");
  } else {
    SpinUntil([&] { return comm.aborted.load(); });
  }
  std::memset(output, 0x55, bytes);
}

NcclResult Start(NcclCall call, const void* input, void* output, size_t count, ncclComm* handle,
                 CUstream_st* stream) {
  ncclComm& comm = Usable(handle);
  Enforce(comm.state != NcclResult::kInProgress, "a call was made while another was in progress");
  Enforce(comm.state == NcclResult::kSuccess, "a call was made after an error");
  Enforce(stream != nullptr, "a collective was put on the default stream");
  Enforce(GpuOf(input) == comm.gpu && GpuOf(output) == comm.gpu,
          "a collective was given memory that is not on its communicator's GPU");
  const size_t part = count * SizeOf(call.type);
  call.input_bytes = part * (call.kind == Kind::kReduceScatter ? comm.size : 1);
  const size_t bytes = part * (call.kind == Kind::kAllgather ? comm.size : 1);
  const auto from = reinterpret_cast<uintptr_t>(input);
  const auto to = reinterpret_cast<uintptr_t>(output);
  const bool in_place = from + (call.kind == Kind::kReduceScatter ? comm.rank * part : 0) ==
                        to + (call.kind == Kind::kAllgather ? comm.rank * part : 0);
  Enforce(in_place || from + call.input_bytes <= to || to + bytes <= from,
          "a collective's input and output overlap, but not as NCCL allows");

  Reserve(stream, true);
  comm.launch_on = stream;
  comm.polls = 0;
  comm.launch = [=, &comm, in = HostAddress(input, call.input_bytes),
                 out = HostAddress(output, bytes)] {
    Count("collectives");
    Enqueue(stream, {{input, call.input_bytes, false}, {output, bytes, true}},
            [=, &comm, place = launched++] {
              SpinUntil([&] { return ended == place; });
              Count("running_collectives");
              Kernel(comm, call, in, out, bytes);
              Count("running_collectives", -1);
              ++ended;
            });
  };
  return comm.state = NcclResult::kInProgress;
}

}  // namespace

extern "C" {

NcclResult ncclGetVersion(int* version) {
  *version = StandInGet("version") == 0 ? 22809 : static_cast<int>(StandInGet("version"));
  return NcclResult::kSuccess;
}

const char* ncclGetErrorString(NcclResult) { return "a remote error"; }
const char* ncclGetLastError(ncclComm*) { return ""; }

NcclResult ncclGetUniqueId(NcclId* id) {
  *id = Exchange::MakeId();
  return NcclResult::kSuccess;
}

NcclResult ncclCommInitRankConfig(ncclComm** handle, int size, NcclId id, int rank,
                                  NcclConfig* config) {
  Enforce(config->magic == 0xcafebeef && config->blocking == 0, "a communicator would block");
  Enforce(config->split_share <= 0, "communicators would share an abort flag");
  // Kept for ever, so that a use after the abort is seen.
  struct Communicators {
    lightship::base::Mutex mutex;
    std::deque<ncclComm> all ABSL_GUARDED_BY(mutex);
  };
  static auto& communicators = *new Communicators;
  const lightship::base::MutexLock lock(communicators.mutex);
  ncclComm& comm = communicators.all.emplace_back(rank, size);
  Count("communicators");
  Count("open_communicators");
  comm.connecting = std::thread([&comm, id] {
    SpinUntil([&] { return comm.aborted || StandInGet("stall_init") == 0; });
    // If a rank never joins, no error is reported, and the state stays kInProgress.
    if (comm.exchange.Connect(id)) comm.state = NcclResult::kSuccess;
  });
  *handle = &comm;
  return NcclResult::kInProgress;
}

NcclResult ncclCommGetAsyncError(ncclComm* handle, NcclResult* state) {
  ncclComm& comm = Usable(handle);
  if (comm.launch && ++comm.polls == 2) {
    comm.state = NcclResult::kSuccess;
    Reserve(comm.launch_on, false);
    std::exchange(comm.launch, {})();
  }
  *state = comm.state;
  return NcclResult::kSuccess;
}

NcclResult ncclCommAbort(ncclComm* handle) {
  ncclComm& comm = Usable(handle);
  SpinUntil([] { return StandInGet("abort_hangs") == 0; });
  comm.aborted = true;
  comm.connecting.join();
  if (comm.launch) Reserve(comm.launch_on, false);
  comm.exchange.HangUp();
  SpinUntil([all = launched.load()] { return ended >= all; });
  comm.exchange.Close(/*wait=*/StandInGet("abort_alone") == 0);
  Count("open_communicators", -1);
  Contexts().back() = (comm.gpu + 1) % kGpus;  // It may leave any device current.
  return NcclResult::kSuccess;
}

NcclResult ncclAllReduce(const void* input, void* output, size_t count, NcclType type, NcclOp op,
                         ncclComm* comm, CUstream_st* stream) {
  return Start({0, Kind::kAllreduce, type, op}, input, output, count, comm, stream);
}

NcclResult ncclReduceScatter(const void* input, void* output, size_t count, NcclType type,
                             NcclOp op, ncclComm* comm, CUstream_st* stream) {
  return Start({0, Kind::kReduceScatter, type, op}, input, output, count, comm, stream);
}

NcclResult ncclAllGather(const void* input, void* output, size_t count, NcclType type,
                         ncclComm* comm, CUstream_st* stream) {
  return Start({0, Kind::kAllgather, type}, input, output, count, comm, stream);
}

NcclResult ncclBroadcast(const void* input, void* output, size_t count, NcclType type, int root,
                         ncclComm* comm, CUstream_st* stream) {
  return Start({0, Kind::kBroadcast, type, {}, root}, input, output, count, comm, stream);
}

}  // extern "C"
}  // namespace lightship::stand_in
