// libnccl.so.2, at its least forgiving. Its kernels run one at a time in the order of their launch,
// so ranks that launch in different orders deadlock, and an abort waits for all of them.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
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

void Sleep(const char* control) {
  std::this_thread::sleep_for(std::chrono::milliseconds(StandInGet(control)));
}

// Runs `move`, which says whether it has moved all its data. If not, the kernel ends as any other
// does once it is aborted, and this returns false.
bool Kernel(ncclComm& comm, const std::function<bool()>& move) {
  if (StandInGet("fail_next") != 0) {
    StandInSet("fail_next", 0);
    comm.state = NcclResult::kRemoteError;
  } else {
    SpinUntil([&] {
      const bool down = StandInGet("fabric_down") != 0;
      if (down || StandInGet("desert") != 0) comm.exchange.HangUp();
      return comm.aborted || (StandInGet("stall") == 0 && !down);
    });
    if (move()) return true;
  }
  const int64_t loss = StandInGet("peer_loss");
  if (loss == kRemoteError) comm.state = NcclResult::kRemoteError;
  if (loss == kWrongData) {
    comm.exchange.HangUp();
    Count("wrong_results");
  } else {
    SpinUntil([&] { return comm.aborted.load(); });
  }
  return false;
}

NcclResult Queue(ncclComm& comm, CUstream_st* stream, const std::vector<Access>& accesses,
                 const std::function<void()>& kernel) {
  Enforce(comm.state != NcclResult::kInProgress, "a call was made while another was in progress");
  Enforce(stream != nullptr, "a collective was put on the default stream");
  for (const Access& access : accesses) {
    Enforce(GpuOf(access.memory) == comm.gpu,
            "a collective was given memory that is not on its communicator's GPU");
  }
  // An earlier kernel can fail at any time, so the caller need not have known.
  NcclResult state = NcclResult::kSuccess;
  if (!comm.state.compare_exchange_strong(state, NcclResult::kInProgress)) return state;
  Reserve(stream, true);
  comm.launch_on = stream;
  comm.polls = 0;
  comm.launch = [=] {
    Enqueue(stream, accesses, [=, place = launched++] {
      SpinUntil([&] { return ended == place; });
      Count("running_collectives");
      kernel();
      Count("running_collectives", -1);
      ++ended;
    });
  };
  return NcclResult::kInProgress;
}

// The messages between ncclGroupStart and ncclGroupEnd, which are one kernel.
struct Batch {
  ncclComm* comm = nullptr;
  CUstream_st* stream = nullptr;
  int peer = 0;
  std::vector<Access> messages;
};
thread_local Batch* open_batch = nullptr;

NcclResult AddMessage(Access message, NcclType type, int peer, ncclComm* comm,
                      CUstream_st* stream) {
  Usable(comm);
  Enforce(open_batch != nullptr && type == NcclType::kUInt8,
          "only batches of bytes are known here");
  if (peer < 0 || peer >= comm->size || peer == comm->rank) return NcclResult::kInvalidArgument;
  open_batch->comm = comm;
  open_batch->stream = stream;
  open_batch->peer = peer;
  open_batch->messages.push_back(message);
  return NcclResult::kSuccess;
}

bool MoveMessage(Exchange& exchange, int peer, const Access& message) {
  auto* const data = static_cast<std::byte*>(const_cast<void*>(message.memory));
  if (!message.writes) return exchange.Send(peer, data, message.bytes);
  if (!exchange.Receive(peer, data, message.bytes)) return false;
  Count("received_bytes", static_cast<int64_t>(message.bytes));
  if (StandInGet("corrupt") > 0) {
    Count("corrupt", -1);
    data[message.bytes / 2] ^= std::byte{1};
  }
  return true;
}

NcclResult Start(NcclCall call, const void* input, void* output, size_t count, ncclComm* handle,
                 CUstream_st* stream) {
  ncclComm& comm = Usable(handle);
  const size_t part = count * SizeOf(call.type);
  call.input_bytes = part * (call.kind == Kind::kReduceScatter ? comm.size : 1);
  const size_t bytes = part * (call.kind == Kind::kAllgather ? comm.size : 1);
  const auto from = reinterpret_cast<uintptr_t>(input);
  const auto to = reinterpret_cast<uintptr_t>(output);
  const bool in_place = from + (call.kind == Kind::kReduceScatter ? comm.rank * part : 0) ==
                        to + (call.kind == Kind::kAllgather ? comm.rank * part : 0);
  Enforce(in_place || from + call.input_bytes <= to || to + bytes <= from,
          "a collective's input and output overlap, but not as NCCL allows");

  Count("collectives");
  const uint64_t order = StandInGet("launch_order");
  StandInSet("launch_order", static_cast<int64_t>(order * 1'000'003 + call.input_bytes));
  const bool on_gpu = GpuOf(input) >= 0 && GpuOf(output) >= 0;
  const std::byte* in = on_gpu ? HostAddress(input, call.input_bytes) : nullptr;
  std::byte* out = on_gpu ? HostAddress(output, bytes) : nullptr;
  const auto move = [=, &comm] {
    const std::optional<std::vector<std::byte>> result = comm.exchange.Run(call, in);
    const size_t offset = call.kind == Kind::kReduceScatter ? comm.rank * bytes : 0;
    if (result) std::memcpy(out, result->data() + offset, bytes);
    return result.has_value();
  };
  return Queue(comm, stream, {{input, call.input_bytes, false}, {output, bytes, true}}, [=, &comm] {
    if (!Kernel(comm, move)) std::memset(out, 0x55, bytes);
  });
}

}  // namespace

extern "C" {

NcclResult ncclGetVersion(int* version) {
  *version = StandInGet("version") == 0 ? 22809 : static_cast<int>(StandInGet("version"));
  return NcclResult::kSuccess;
}

const char* ncclGetErrorString(NcclResult result) {
  if (result == NcclResult::kInvalidUsage) return "invalid usage";
  return result == NcclResult::kCudaError ? "unhandled cuda error" : "a remote error";
}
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
  const char* host = std::getenv("NCCL_HOSTID");
  const uint64_t gpu = std::hash<std::string>()(host == nullptr ? "" : host) + comm.gpu;
  comm.connecting = std::thread([&comm, id, gpu] {
    Sleep("init_ms");
    SpinUntil([&] { return comm.aborted || StandInGet("stall_init") == 0; });
    bool duplicate = false;
    // If a rank never joins, no error is reported, and the state stays kInProgress.
    if (!comm.exchange.Connect(id, gpu, duplicate)) return;
    const bool full = std::cmp_greater(StandInGet("nccl_bytes"), FreeBytes());
    if (!duplicate && !full) Count("ready_communicators");
    comm.state = duplicate ? NcclResult::kInvalidUsage
                 : full    ? NcclResult::kCudaError
                           : NcclResult::kSuccess;
  });
  *handle = &comm;
  return NcclResult::kInProgress;
}

NcclResult ncclCommGetAsyncError(ncclComm* handle, NcclResult* state) {
  ncclComm& comm = Usable(handle);
  if (comm.launch && ++comm.polls == 2) {
    NcclResult in_progress = NcclResult::kInProgress;
    comm.state.compare_exchange_strong(in_progress, NcclResult::kSuccess);
    Reserve(comm.launch_on, false);
    std::exchange(comm.launch, {})();
  }
  *state = comm.state;
  return NcclResult::kSuccess;
}

NcclResult ncclCommAbort(ncclComm* handle) {
  ncclComm& comm = Usable(handle);
  Count("aborts");
  SpinUntil([] { return StandInGet("abort_hangs") == 0; });
  comm.aborted = true;
  comm.connecting.join();
  if (comm.launch) Reserve(comm.launch_on, false);
  comm.exchange.HangUp();
  SpinUntil([all = launched.load()] { return ended >= all; });
  comm.exchange.Close(/*wait=*/StandInGet("abort_alone") == 0);
  Sleep("abort_ms");
  Count("open_communicators", -1);
  Contexts().back() = (comm.gpu + 1) % kGpus;  // It may leave any device current.
  return NcclResult::kSuccess;
}

NcclResult ncclGroupStart() {
  Enforce(open_batch == nullptr, "batches do not nest here");
  open_batch = new Batch;
  return NcclResult::kSuccess;
}

NcclResult ncclGroupEnd() {
  const std::unique_ptr<Batch> batch(std::exchange(open_batch, nullptr));
  if (batch->messages.empty()) return NcclResult::kSuccess;
  std::vector<Access> contents = batch->messages;
  for (Access& message : contents) message.memory = HostAddress(message.memory, message.bytes);
  return Queue(*batch->comm, batch->stream, batch->messages,
               [=, comm = batch->comm, peer = batch->peer] {
                 Kernel(*comm, [&] {
                   return std::ranges::all_of(contents, [&](const Access& each) {
                     return MoveMessage(comm->exchange, peer, each);
                   });
                 });
               });
}

NcclResult ncclSend(const void* data, size_t count, NcclType type, int peer, ncclComm* comm,
                    CUstream_st* stream) {
  return AddMessage({data, count, false}, type, peer, comm, stream);
}

NcclResult ncclRecv(void* data, size_t count, NcclType type, int peer, ncclComm* comm,
                    CUstream_st* stream) {
  return AddMessage({data, count, true}, type, peer, comm, stream);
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
