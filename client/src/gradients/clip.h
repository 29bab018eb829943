#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "lightship/process_group.h"

namespace lightship::client {

// ClipGlobalNorm for a rank that scales more tensors than it counts, because another rank counts
// the rest. With `stream`, that and the tensors' streams wait for the scaling in the host's place.
absl::StatusOr<double> Clip(const std::vector<Tensor>& counted, const std::vector<Tensor>& scaled,
                            double max_norm, double p, const std::vector<ProcessGroup*>& groups,
                            std::optional<void*> stream = std::nullopt);

}  // namespace lightship::client
