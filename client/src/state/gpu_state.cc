#include "client/src/state/gpu_state.h"

#include <algorithm>

#include "lib/collective/memory.h"

namespace lightship::client {

std::optional<Device> StartNcclFor(const Snapshot& own, const HealRoute& route) {
  if (route.nccl == nullptr) return std::nullopt;
  std::optional<Device> device;
  for (const auto& [name, state] : own) {
    for (const auto& [part, tensor] : state.tensors) {
      if (!collective::OnGpu(tensor)) continue;
      if (device.value_or(tensor.device()) != tensor.device()) return std::nullopt;
      device = tensor.device();
    }
  }
  if (!device || !collective::cuda::LoadNccl().ok()) return std::nullopt;
  const absl::StatusOr<collective::cuda::Gpu*> gpu = collective::cuda::Gpu::Get(device->index);
  if (!gpu.ok()) return std::nullopt;
  route.nccl->Start(**gpu);
  return route.nccl->gpu() == *gpu ? device : std::nullopt;
}

bool HasGpuTensor(const Snapshot& snapshot) {
  return std::ranges::any_of(snapshot, [](const auto& entry) {
    return std::ranges::any_of(entry.second.tensors, collective::OnGpu, &State::Entry::tensor);
  });
}

}  // namespace lightship::client
