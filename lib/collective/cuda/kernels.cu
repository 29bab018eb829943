// The entry points of kernels.ptx. Only scripts/ptx compiles this.

#include "lib/collective/cuda/device_code.h"

namespace lightship::collective::cuda {

extern "C" __global__ void lightship_map(const MapArguments arguments) {
  device_code::Map(arguments, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

extern "C" __global__ void lightship_fold(const FoldArguments arguments) {
  device_code::Fold(arguments, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

}  // namespace lightship::collective::cuda
