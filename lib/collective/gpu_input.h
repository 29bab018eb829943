#pragma once

#include <vector>

#include "absl/status/status.h"
#include "lib/collective/collective.h"
#include "lib/collective/cuda/gpu.h"

namespace lightship::collective {

struct GpuInput {
  cuda::Gpu* gpu = nullptr;
  // Once the GPU has passed these, the caller's earlier work on the tensors is done.
  std::vector<cuda::Event> written;
};

// Checks a validated collective's GPU memory and sets its `gpu_input`. It calls CUDA, so it may
// block, and belongs on the caller's thread before any lock is taken.
absl::Status MarkGpuInput(Collective& collective);

}  // namespace lightship::collective
