// The entry points of kernels.ptx. Only scripts/ptx compiles this.

#include "lib/collective/cuda/device_code.h"
#include "lib/collective/cuda/device_hash.h"

namespace lightship::collective::cuda {

LIGHTSHIP_DEVICE Place Here() {
  return {blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x, blockIdx.y};
}

extern "C" __global__ void lightship_map(const __grid_constant__ MapArguments arguments) {
  device_code::Map(arguments, Here());
}

extern "C" __global__ void lightship_fold(const __grid_constant__ FoldArguments arguments) {
  device_code::Fold(arguments, Here());
}

extern "C" __global__ void lightship_hash(const __grid_constant__ HashArguments arguments) {
  device_code::Hash(arguments, Here());
}

}  // namespace lightship::collective::cuda
