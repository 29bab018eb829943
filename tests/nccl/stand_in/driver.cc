// libcuda.so.1. It has no call that synchronises the device, so the product can make none.

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>

#include "lib/collective/cuda/device_code.h"
#include "lib/collective/cuda/device_hash.h"
#include "tests/nccl/stand_in/device.h"

struct CUctx_st {
  int gpu;
};
struct CUmod_st {
  std::string_view text;
};
struct CUfunc_st {
  std::string_view name;
  size_t argument_bytes;
};

namespace lightship::stand_in {
namespace {

using collective::cuda::Address;
using collective::cuda::FoldArguments;
using collective::cuda::HashArguments;
using collective::cuda::MapArguments;
using collective::cuda::Place;
using collective::cuda::Result;
namespace cuda = collective::cuda;

constexpr Result kOk = Result::kSuccess;
constexpr Result kIllegalAddress{700};

std::array<CUctx_st, kGpus> contexts = {{{0}, {1}}};
std::array<CUfunc_st, 3> kernels = {{{"lightship_map", sizeof(MapArguments)},
                                     {"lightship_fold", sizeof(FoldArguments)},
                                     {"lightship_hash", sizeof(HashArguments)}}};
thread_local int capture_mode = 0;

void* PointerTo(Address address) { return reinterpret_cast<void*>(address); }

// The memory that one launch uses.
class KernelMemory {
 public:
  // Checks and notes a range, and returns the address at which the host finds its contents.
  template <typename T>
  T* Use(T* memory, size_t count, DataType type, bool writes) {
    constexpr std::array<size_t, 8> kSizes = {2, 2, 4, 8, 4, 8, 1, 1};
    const size_t size = kSizes.at(static_cast<size_t>(type));
    if (count == 0) return memory;
    Enforce(GpuOf(memory) >= 0, "a kernel was given host memory");
    Enforce(reinterpret_cast<uintptr_t>(memory) % size == 0,
            "a kernel was given misaligned memory");
    accesses_.push_back({memory, count * size, writes});
    return reinterpret_cast<T*>(HostAddress(memory, count * size));
  }

  // Runs the source that the PTX was compiled from, for each thread of the grid, last to first.
  template <typename Arguments, typename Kernel>
  void Launch(Kernel kernel, const Arguments& arguments, Place grid, CUstream_st* stream) const {
    Enqueue(stream, accesses_, [=] {
      for (uint64_t span = grid.span; span-- > 0;) {
        for (uint64_t thread = grid.threads; thread-- > 0;) {
          kernel(arguments, {thread, grid.threads, span});
        }
      }
    });
  }

 private:
  std::vector<Access> accesses_;
};

// `grid` has the number of rows as its span.
void LaunchMap(MapArguments a, Place grid, CUstream_st* stream) {
  KernelMemory memory;
  for (auto& [out, in, count] : std::span(a.spans).first(grid.span)) {
    out = memory.Use(out, count, a.out_type, true);
    in = memory.Use(in, count, a.in_type, false);
  }
  memory.Launch(cuda::device_code::Map, a, grid, stream);
}

void LaunchFold(FoldArguments a, Place grid, CUstream_st* stream) {
  KernelMemory memory;
  a.totals = memory.Use(a.totals, grid.threads, DataType::kFloat64, true);
  for (cuda::Span& span : std::span(a.spans).first(a.span_count)) {
    span.in = memory.Use(span.in, span.count, a.type, false);
  }
  memory.Launch(cuda::device_code::Fold, a, grid, stream);
}

void LaunchHash(HashArguments a, Place grid, CUstream_st* stream) {
  KernelMemory memory;
  a.rows = memory.Use(a.rows, grid.span * cuda::kHashRowWords, DataType::kInt64, true);
  for (cuda::HashRun& run : std::span(a.runs).first(grid.span)) {
    run.input = memory.Use(run.input, run.bytes, DataType::kUInt8, false);
    run.result = memory.Use(run.result, run.result == nullptr ? 0 : 1, DataType::kInt64, true);
  }
  memory.Launch(cuda::device_code::Hash, a, grid, stream);
}

}  // namespace

extern "C" {

Result cuInit(unsigned) { return kOk; }

Result cuGetErrorString(Result result, const char** text) {
  *text = result == Result::kOutOfMemory ? "out of memory" : "an illegal memory access";
  return kOk;
}

Result cuDeviceGetCount(int* count) {
  *count = kGpus;
  return kOk;
}

Result cuDeviceGet(int* device, int index) {
  *device = index;
  return kOk;
}

Result cuDeviceGetUuid_v2(CUuuid_st* uuid, int device) {
  std::memset(uuid, 1 + device, cuda::kUuidBytes);
  return kOk;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kOk;
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
  CurrentGpu();
  *total = *free = FreeBytes();
  return kOk;
}

Result cuDevicePrimaryCtxRetain(CUctx_st** context, int device) {
  *context = &contexts.at(device);
  return kOk;
}

Result cuCtxPushCurrent_v2(CUctx_st* context) {
  Contexts().push_back(context->gpu);
  return kOk;
}

Result cuCtxPopCurrent_v2(CUctx_st** context) {
  *context = &contexts.at(CurrentGpu());
  Contexts().pop_back();
  return kOk;
}

Result cuPointerGetAttribute(void* value, int attribute, Address address) {
  Enforce(attribute == cuda::kPointerDeviceOrdinal, "an unknown attribute was asked for");
  const int gpu = GpuOf(PointerTo(address));
  if (gpu < 0) return Result::kInvalidValue;
  *static_cast<int*>(value) = gpu;
  return kOk;
}

Result cuMemAllocAsync(Address* address, size_t bytes, CUstream_st* stream) {
  if (bytes > FreeBytes()) return Result::kOutOfMemory;
  Count("allocations");
  *address = reinterpret_cast<Address>(AllocateOnGpu(bytes, stream));
  return kOk;
}

Result cuMemFreeAsync(Address address, CUstream_st* stream) {
  if (StandInGet("device_fault") != 0) return kIllegalAddress;
  FreeOnGpu(PointerTo(address), stream);
  return kOk;
}

Result cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  CurrentGpu();
  Count("allocations");
  *memory = AllocatePinned(bytes);
  return kOk;
}

Result cuMemcpyAsync(Address to, Address from, size_t bytes, CUstream_st* stream) {
  Enforce(to + bytes <= from || from + bytes <= to, "a copy's two sides overlap");
  void* const out = PointerTo(to);
  const void* const in = PointerTo(from);
  if (GpuOf(out) < 0 || GpuOf(in) < 0) Count("copied_bytes", static_cast<int64_t>(bytes));
  Enqueue(stream, {{out, bytes, true}, {in, bytes, false}},
          [out = HostAddress(out, bytes), in = HostAddress(in, bytes), bytes] {
            std::memcpy(out, in, bytes);
          });
  return kOk;
}

Result cuMemsetD8Async(Address to, unsigned char value, size_t bytes, CUstream_st* stream) {
  void* const out = KernelMemory().Use(PointerTo(to), bytes, DataType::kUInt8, true);
  Enqueue(stream, {{PointerTo(to), bytes, true}}, [=] { std::memset(out, value, bytes); });
  return kOk;
}

Result cuStreamCreate(CUstream_st** stream, unsigned flags) {
  Enforce(flags == cuda::kNonBlockingStream, "a stream would wait for the default stream");
  Count("allocations");
  *stream = NewStream();
  return kOk;
}

Result cuStreamDestroy_v2(CUstream_st* stream) {
  DeleteStream(stream);
  return kOk;
}

Result cuStreamIsCapturing(CUstream_st*, int* capturing) {
  *capturing = static_cast<int>(StandInGet("capturing"));
  return kOk;
}

Result cuStreamWaitEvent(CUstream_st* stream, CUevent_st* event, unsigned) {
  WaitFor(event, stream);
  return kOk;
}

Result cuEventCreate(CUevent_st** event, unsigned) {
  Count("allocations");
  *event = NewEvent();
  return kOk;
}

Result cuEventRecord(CUevent_st* event, CUstream_st* stream) {
  Record(event, stream);
  return kOk;
}

Result cuEventQuery(CUevent_st* event) {
  Enforce(StandInGet("other_capture") == 0 || capture_mode == cuda::kRelaxedCapture,
          "a query has ruined another thread's capture of a graph");
  if (StandInGet("device_fault") != 0) return kIllegalAddress;
  return Reached(event) ? kOk : Result::kNotReady;
}

Result cuModuleLoadData(CUmod_st** module, const void* text) {
  static std::array<CUmod_st, kGpus> modules;
  *module = &(modules.at(CurrentGpu()) = {static_cast<const char*>(text)});
  return kOk;
}

Result cuModuleGetFunction(CUfunc_st** function, CUmod_st* module, const char* name) {
  auto* const kernel = std::ranges::find(kernels, name, &CUfunc_st::name);
  Enforce(kernel != kernels.end(), "there is no such kernel");
  const std::string entry = std::string(".entry ") + name + "(\n\t.param .align 8 .b8 " + name +
                            "_param_0[" + std::to_string(kernel->argument_bytes);
  Enforce(module->text.find(entry + "]\n)") != std::string_view::npos,
          "the PTX has no such kernel, with arguments of that size");
  *function = kernel;
  return kOk;
}

Result cuLaunchKernel(CUfunc_st* kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                      unsigned block, unsigned block_y, unsigned block_z, unsigned,
                      CUstream_st* stream, void** arguments, void**) {
  if (StandInGet("device_fault") != 0) return kIllegalAddress;
  Enforce(blocks > 0 && block > 0 && block <= 1024 && blocks_y > 0 && blocks_y <= cuda::kMaxSpans &&
              blocks_z * block_y * block_z == 1,
          "a kernel was launched on a grid that it cannot take");
  const Place grid = {0, uint64_t{blocks} * block, blocks_y};
  if (kernel->name == "lightship_map") {
    LaunchMap(*static_cast<MapArguments*>(arguments[0]), grid, stream);
  } else if (kernel->name == "lightship_fold") {
    LaunchFold(*static_cast<FoldArguments*>(arguments[0]), grid, stream);
  } else {
    LaunchHash(*static_cast<HashArguments*>(arguments[0]), grid, stream);
  }
  return kOk;
}

// Tests hold up a stream with this.
Result cuLaunchHostFunc(CUstream_st* stream, void (*function)(void*), void* argument) {
  Enqueue(stream, {}, [=] { function(argument); });
  return kOk;
}

}  // extern "C"
}  // namespace lightship::stand_in
