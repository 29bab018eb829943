#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "lightship/process_group.h"

namespace lightship::client {

// ClipGlobalNorm for a rank that scales more tensors than it counts, because another rank counts
// the rest.
absl::StatusOr<double> Clip(const std::vector<Tensor>& counted, const std::vector<Tensor>& scaled,
                            double max_norm, double p, const std::vector<ProcessGroup*>& groups);

}  // namespace lightship::client
