#pragma once

#include <climits>
#include <cstddef>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;
struct CUuuid_st;
struct ncclComm;

// What Lightship uses of the binary interfaces of the CUDA driver and NCCL, declared here so that
// it builds without their headers. tests/nccl/abi_check.cc compares the two where those exist.
namespace lightship::collective::cuda {

enum class Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotReady = 600,
  kCaptureImplicit = 906,
};

using Address = unsigned long long;

inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kEventWithoutTiming = 2;
inline constexpr unsigned kPortableHostMemory = 1;
inline constexpr int kPointerDeviceOrdinal = 9;
inline constexpr Address kPerThreadStream = 2;
inline constexpr int kRelaxedCapture = 2;
inline constexpr size_t kUuidBytes = 16;

enum class NcclResult : int {
  kSuccess = 0,
  kCudaError = 1,
  kInvalidArgument = 4,
  kInvalidUsage = 5,
  kRemoteError = 6,
  kInProgress = 7,
};

enum class NcclOp : int { kSum = 0, kMax = 2, kMin = 3 };

enum class NcclType : int {
  kUInt8 = 1,
  kInt32 = 2,
  kInt64 = 4,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9,
};

struct NcclId {
  char bytes[128];
};

// Before 2.26.2, an abort could hang for reasons of NCCL's own.
inline constexpr int kOldestNccl = 22602;

// ncclConfig_t as that release declares it. Later releases take their defaults for the fields that
// they have added.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestNccl;
  int blocking = 0;
  int cluster_size = INT_MIN;
  int min_blocks = INT_MIN;
  int max_blocks = INT_MIN;
  const char* network = nullptr;
  int split_share = INT_MIN;
  int traffic_class = INT_MIN;
};

// X(our name, the header's name, what the exported symbol adds to that, signature). None of the
// driver's functions here synchronises the device.
// clang-format off
#define LIGHTSHIP_DRIVER_FUNCTIONS(X)                                                              \
  X(init, cuInit, "", Result(unsigned))                                                            \
  X(error_text, cuGetErrorString, "", Result(Result, const char**))                                \
  X(count_devices, cuDeviceGetCount, "", Result(int*))                                             \
  X(get_device, cuDeviceGet, "", Result(int*, int))                                                \
  X(get_uuid, cuDeviceGetUuid_v2, "", Result(CUuuid_st*, int))                                     \
  X(retain_context, cuDevicePrimaryCtxRetain, "", Result(CUctx_st**, int))                         \
  X(push_context, cuCtxPushCurrent, "_v2", Result(CUctx_st*))                                      \
  X(pop_context, cuCtxPopCurrent, "_v2", Result(CUctx_st**))                                       \
  X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, "", Result(int*))                        \
  X(pointer_attribute, cuPointerGetAttribute, "", Result(void*, int, Address))                     \
  X(get_memory, cuMemGetInfo, "_v2", Result(size_t*, size_t*))                                     \
  X(allocate, cuMemAllocAsync, "", Result(Address*, size_t, CUstream_st*))                         \
  X(free, cuMemFreeAsync, "", Result(Address, CUstream_st*))                                       \
  X(allocate_pinned, cuMemHostAlloc, "", Result(void**, size_t, unsigned))                         \
  X(copy, cuMemcpyAsync, "", Result(Address, Address, size_t, CUstream_st*))                       \
  X(set_bytes, cuMemsetD8Async, "", Result(Address, unsigned char, size_t, CUstream_st*))          \
  X(create_stream, cuStreamCreate, "", Result(CUstream_st**, unsigned))                            \
  X(destroy_stream, cuStreamDestroy, "_v2", Result(CUstream_st*))                                  \
  X(is_capturing, cuStreamIsCapturing, "", Result(CUstream_st*, int*))                             \
  X(wait_event, cuStreamWaitEvent, "", Result(CUstream_st*, CUevent_st*, unsigned))                \
  X(create_event, cuEventCreate, "", Result(CUevent_st**, unsigned))                               \
  X(record_event, cuEventRecord, "", Result(CUevent_st*, CUstream_st*))                            \
  X(query_event, cuEventQuery, "", Result(CUevent_st*))                                            \
  X(load_module, cuModuleLoadData, "", Result(CUmod_st**, const void*))                            \
  X(get_function, cuModuleGetFunction, "", Result(CUfunc_st**, CUmod_st*, const char*))            \
  X(launch, cuLaunchKernel, "", Result(CUfunc_st*, unsigned, unsigned, unsigned, unsigned,         \
                                       unsigned, unsigned, unsigned, CUstream_st*, void**, void**))

#define LIGHTSHIP_NCCL_FUNCTIONS(X)                                                                \
  X(get_version, ncclGetVersion, "", NcclResult(int*))                                             \
  X(error_text, ncclGetErrorString, "", const char*(NcclResult))                                   \
  X(last_error, ncclGetLastError, "", const char*(ncclComm*))                                      \
  X(make_id, ncclGetUniqueId, "", NcclResult(NcclId*))                                             \
  X(init, ncclCommInitRankConfig, "", NcclResult(ncclComm**, int, NcclId, int, NcclConfig*))       \
  X(get_state, ncclCommGetAsyncError, "", NcclResult(ncclComm*, NcclResult*))                      \
  X(abort, ncclCommAbort, "", NcclResult(ncclComm*))                                               \
  X(begin_batch, ncclGroupStart, "", NcclResult())                                                 \
  X(end_batch, ncclGroupEnd, "", NcclResult())                                                     \
  X(send, ncclSend, "", NcclResult(const void*, size_t, NcclType, int, ncclComm*, CUstream_st*))   \
  X(receive, ncclRecv, "", NcclResult(void*, size_t, NcclType, int, ncclComm*, CUstream_st*))      \
  X(allreduce, ncclAllReduce, "",                                                                  \
    NcclResult(const void*, void*, size_t, NcclType, NcclOp, ncclComm*, CUstream_st*))             \
  X(reduce_scatter, ncclReduceScatter, "",                                                         \
    NcclResult(const void*, void*, size_t, NcclType, NcclOp, ncclComm*, CUstream_st*))             \
  X(allgather, ncclAllGather, "",                                                                  \
    NcclResult(const void*, void*, size_t, NcclType, ncclComm*, CUstream_st*))                     \
  X(broadcast, ncclBroadcast, "",                                                                  \
    NcclResult(const void*, void*, size_t, NcclType, int, ncclComm*, CUstream_st*))
// clang-format on

}  // namespace lightship::collective::cuda
