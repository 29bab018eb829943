// libcuda.so.1. It has no call that synchronises the device, so the product can make none.

#include <array>
#include <cstring>
#include <string_view>

#include "lib/collective/cuda/device_code.h"
#include "tests/nccl/stand_in/device.h"

struct CUctx_st {
  int gpu;
};
struct CUmod_st {
  std::string_view text;
};
struct CUfunc_st {
  std::string_view name;
};

namespace lightship::stand_in {
namespace {

using collective::cuda::Address;
using collective::cuda::FoldArguments;
using collective::cuda::MapArguments;
using collective::cuda::Result;
namespace cuda = collective::cuda;

constexpr Result kOk = Result::kSuccess;
constexpr Result kIllegalAddress{700};

std::array<CUctx_st, kGpus> contexts = {{{0}, {1}}};
CUfunc_st map_kernel = {"lightship_map"};
CUfunc_st fold_kernel = {"lightship_fold"};

void* PointerTo(Address address) { return reinterpret_cast<void*>(address); }

// Checks memory that a kernel is given, and describes the access that it will make.
Access Elements(const void* memory, size_t count, DataType type, bool writes) {
  constexpr std::array<size_t, 8> kSizes = {2, 2, 4, 8, 4, 8, 1, 1};
  const size_t size = kSizes.at(static_cast<size_t>(type));
  Enforce(GpuOf(memory) >= 0, "a kernel was given host memory");
  Enforce(reinterpret_cast<uintptr_t>(memory) % size == 0, "a kernel was given misaligned memory");
  return {memory, count * size, writes};
}

std::byte* Contents(const Access& access) { return HostAddress(access.memory, access.bytes); }

// Runs the source that the PTX was compiled from, for each thread of the grid, last to first.
template <typename Arguments, typename Kernel>
std::function<void()> OverGrid(Kernel kernel, Arguments arguments, uint64_t threads) {
  return [=] {
    for (uint64_t thread = threads; thread-- > 0;) kernel(arguments, thread, threads);
  };
}

void LaunchMap(MapArguments a, uint64_t threads, CUstream_st* stream) {
  const Access out = Elements(a.out, a.count, a.out_type, true);
  const Access in = Elements(a.in, a.count, a.in_type, false);
  a.out = Contents(out);
  a.in = Contents(in);
  Enqueue(stream, {out, in}, OverGrid(cuda::device_code::Map, a, threads));
}

void LaunchFold(FoldArguments a, uint64_t threads, CUstream_st* stream) {
  const Access totals = Elements(a.totals, std::min(threads, a.count), DataType::kFloat64, true);
  const Access in = Elements(a.in, a.count, a.type, false);
  a.totals = reinterpret_cast<double*>(Contents(totals));
  a.in = Contents(in);
  Enqueue(stream, {totals, in}, OverGrid(cuda::device_code::Fold, a, threads));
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
  if (StandInGet("memory_full") != 0) return Result::kOutOfMemory;
  Count("allocations");
  *address = reinterpret_cast<Address>(AllocateOnGpu(bytes, stream));
  return kOk;
}

Result cuMemFreeAsync(Address address, CUstream_st* stream) {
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
  const Access out = {PointerTo(to), bytes, true};
  const Access in = {PointerTo(from), bytes, false};
  Enqueue(stream, {out, in},
          [out = Contents(out), in = Contents(in), bytes] { std::memcpy(out, in, bytes); });
  return kOk;
}

Result cuMemsetD8Async(Address to, unsigned char value, size_t bytes, CUstream_st* stream) {
  const Access out = Elements(PointerTo(to), bytes, DataType::kUInt8, true);
  Enqueue(stream, {out}, [out = Contents(out), value, bytes] { std::memset(out, value, bytes); });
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
  if (StandInGet("device_fault") != 0) return kIllegalAddress;
  return Reached(event) ? kOk : Result::kNotReady;
}

Result cuModuleLoadData(CUmod_st** module, const void* text) {
  static std::array<CUmod_st, kGpus> modules;
  *module = &(modules.at(CurrentGpu()) = {static_cast<const char*>(text)});
  return kOk;
}

Result cuModuleGetFunction(CUfunc_st** function, CUmod_st* module, const char* name) {
  const bool map = name == map_kernel.name;
  const std::string entry = std::string(".entry ") + name + "(\n\t.param .align 8 .b8 " + name +
                            "_param_0[" +
                            std::to_string(map ? sizeof(MapArguments) : sizeof(FoldArguments));
  Enforce(module->text.find(entry + "]\n)") != std::string_view::npos,
          "the PTX has no such kernel, with arguments of that size");
  *function = map ? &map_kernel : &fold_kernel;
  return kOk;
}

Result cuLaunchKernel(CUfunc_st* kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                      unsigned block, unsigned block_y, unsigned block_z, unsigned,
                      CUstream_st* stream, void** arguments, void**) {
  if (StandInGet("device_fault") != 0) return kIllegalAddress;
  Enforce(blocks > 0 && block > 0 && block <= 1024 && blocks_y * blocks_z * block_y * block_z == 1,
          "a kernel was launched on a grid that it cannot take");
  const uint64_t threads = uint64_t{blocks} * block;
  if (kernel == &map_kernel) {
    LaunchMap(*static_cast<MapArguments*>(arguments[0]), threads, stream);
  } else {
    LaunchFold(*static_cast<FoldArguments*>(arguments[0]), threads, stream);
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
