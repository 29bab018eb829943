#pragma once

#include "lib/collective/backend.h"
#include "lib/collective/nccl/communicator.h"

namespace lightship::collective {

// Gives NCCL's collectives the meaning that ProcessGroup states: averages are summed in a wider
// type, a NaN wins a maximum or minimum, and ranks that do not contribute add the identity.
class NcclAlgorithms {
 public:
  // The arguments must outlive it.
  NcclAlgorithms(Communicator& communicator, const GroupSpec& spec)
      : communicator_(communicator), stream_(communicator.stream()), spec_(spec) {}

  // Only queues its kernels on the communicator's stream. The tensors must not be empty.
  absl::Status Run(const Collective& collective, double divisor);

 private:
  absl::Status Reduce(const Collective& collective, double divisor);
  absl::Status ReduceByPieces(const Collective& collective, double divisor);
  absl::Status Encode(const Tensor& wire, const Tensor& input, ReduceOp op);
  absl::Status Allgather(const Collective& collective);

  Communicator& communicator_;
  cuda::Stream& stream_;
  const GroupSpec& spec_;
};

}  // namespace lightship::collective
