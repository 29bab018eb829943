// Compiles only if our declarations agree with the real headers of CUDA and NCCL.

#if __has_include(<cuda.h>) && __has_include(<nccl.h>)

#include <cuda.h>
#include <nccl.h>

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lib/collective/cuda/abi.h"

namespace lightship::collective::cuda {
namespace {

// Maps a type of CUDA's or NCCL's headers to the one that abi.h declares for it.
template <typename T>
struct Ours : std::type_identity<T> {};
template <typename T>
using OursFor = typename Ours<T>::type;
template <typename T>
struct Ours<T*> : std::type_identity<OursFor<T>*> {};
template <typename Returned, typename... Parameters>
struct Ours<Returned(Parameters...)>
    : std::type_identity<OursFor<Returned>(OursFor<Parameters>...)> {};

#define STANDS_FOR(ours, theirs)                     \
  template <>                                        \
  struct Ours<theirs> : std::type_identity<ours> {}; \
  static_assert(sizeof(ours) <= sizeof(theirs) && alignof(ours) == alignof(theirs))
STANDS_FOR(Result, CUresult);
STANDS_FOR(int, CUpointer_attribute);
STANDS_FOR(int, CUstreamCaptureStatus);
STANDS_FOR(int, CUstreamCaptureMode);
STANDS_FOR(NcclResult, ncclResult_t);
STANDS_FOR(NcclOp, ncclRedOp_t);
STANDS_FOR(NcclType, ncclDataType_t);
STANDS_FOR(NcclId, ncclUniqueId);
STANDS_FOR(NcclConfig, ncclConfig_t);
static_assert(sizeof(NcclId) == sizeof(ncclUniqueId));

// The header renames a function to the symbol that has its current meaning.
#define EXPANDED(name) #name
#define CHECK_FUNCTION(field, name, suffix, ...)                              \
  static_assert(std::is_same_v<OursFor<decltype(name)>, __VA_ARGS__>, #name); \
  static_assert(std::string_view(EXPANDED(name)) == #name suffix, #name);
LIGHTSHIP_DRIVER_FUNCTIONS(CHECK_FUNCTION)
LIGHTSHIP_NCCL_FUNCTIONS(CHECK_FUNCTION)

#define EQUAL(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs))
EQUAL(Result::kSuccess, CUDA_SUCCESS);
EQUAL(Result::kInvalidValue, CUDA_ERROR_INVALID_VALUE);
EQUAL(Result::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
EQUAL(Result::kNotReady, CUDA_ERROR_NOT_READY);
EQUAL(Result::kCaptureImplicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
EQUAL(kNonBlockingStream, CU_STREAM_NON_BLOCKING);
EQUAL(kEventWithoutTiming, CU_EVENT_DISABLE_TIMING);
EQUAL(kPortableHostMemory, CU_MEMHOSTALLOC_PORTABLE);
EQUAL(kPointerDeviceOrdinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
EQUAL(0, CU_STREAM_CAPTURE_STATUS_NONE);
EQUAL(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED);
EQUAL(kUuidBytes, sizeof(CUuuid));
#define TEXT_OF(macro) EXPANDED(macro)
static_assert(kPerThreadStream == 2 &&
              std::string_view(TEXT_OF(CU_STREAM_PER_THREAD)).ends_with("0x2)"));

EQUAL(NcclResult::kSuccess, ncclSuccess);
EQUAL(NcclResult::kCudaError, ncclUnhandledCudaError);
EQUAL(NcclResult::kInvalidArgument, ncclInvalidArgument);
EQUAL(NcclResult::kInvalidUsage, ncclInvalidUsage);
EQUAL(NcclResult::kRemoteError, ncclRemoteError);
EQUAL(NcclResult::kInProgress, ncclInProgress);
EQUAL(NcclOp::kSum, ncclSum);
EQUAL(NcclOp::kMax, ncclMax);
EQUAL(NcclOp::kMin, ncclMin);
EQUAL(NcclType::kUInt8, ncclUint8);
EQUAL(NcclType::kInt32, ncclInt32);
EQUAL(NcclType::kInt64, ncclInt64);
EQUAL(NcclType::kFloat16, ncclFloat16);
EQUAL(NcclType::kFloat32, ncclFloat32);
EQUAL(NcclType::kFloat64, ncclFloat64);
EQUAL(NcclType::kBFloat16, ncclBfloat16);
EQUAL(kOldestNccl, NCCL_VERSION(2, 26, 2));

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 26, 2)
constexpr ncclConfig_t kTheirs = NCCL_CONFIG_INITIALIZER;
#define SAME_PLACE(ours, theirs)                                                \
  static_assert(offsetof(NcclConfig, ours) == offsetof(ncclConfig_t, theirs) && \
                std::is_same_v<decltype(NcclConfig::ours), decltype(ncclConfig_t::theirs)>)
#define SAME_DEFAULT(ours, theirs) \
  SAME_PLACE(ours, theirs);        \
  static_assert(NcclConfig().ours == kTheirs.theirs)
SAME_PLACE(size, size);
SAME_DEFAULT(magic, magic);
SAME_PLACE(version, version);
SAME_PLACE(blocking, blocking);
SAME_DEFAULT(cluster_size, cgaClusterSize);
SAME_DEFAULT(min_blocks, minCTAs);
SAME_DEFAULT(max_blocks, maxCTAs);
SAME_DEFAULT(network, netName);
SAME_DEFAULT(split_share, splitShare);
SAME_DEFAULT(traffic_class, trafficClass);
// NCCL copies `size` bytes, so padding at the end would land in a later field.
static_assert(sizeof(NcclConfig) == offsetof(NcclConfig, traffic_class) + sizeof(int));
#endif

}  // namespace
}  // namespace lightship::collective::cuda

#endif
