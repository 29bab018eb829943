#include "lib/collective/gpu_input.h"

#include <memory>
#include <utility>

#include "lib/base/status_macros.h"
#include "lib/collective/memory.h"

namespace lightship::collective {

absl::Status MarkGpuInput(Collective& collective) {
  RETURN_IF_ERROR(CheckDevice(collective.input));
  if (collective.output.data() != collective.input.data() ||
      collective.output.stream() != collective.input.stream()) {
    RETURN_IF_ERROR(CheckDevice(collective.output));
  }
  if (collective.by_nccl) RETURN_IF_ERROR(cuda::LoadNccl().status());
  auto input = std::make_shared<GpuInput>();
  ASSIGN_OR_RETURN(input->gpu, cuda::Gpu::Get(collective.input.device().index));
  for (void* stream : {collective.input.stream(), collective.output.stream()}) {
    ASSIGN_OR_RETURN(cuda::Event event, input->gpu->Mark(stream));
    input->written.push_back(std::move(event));
    if (stream == collective.output.stream()) break;
  }
  collective.gpu_input = std::move(input);
  return absl::OkStatus();
}

}  // namespace lightship::collective
