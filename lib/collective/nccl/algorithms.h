#pragma once

#include <memory>

#include "lib/collective/backend.h"
#include "lib/collective/nccl/communicator.h"

namespace lightship::collective {

// Gives NCCL's collectives the meaning that ProcessGroup states: averages are summed in a wider
// type, a NaN wins a maximum or minimum, and ranks that do not contribute add the identity.
class NcclAlgorithms {
 public:
  // The arguments must outlive it.
  NcclAlgorithms(Communicator& communicator, cuda::Stream& stream, const GroupSpec& spec)
      : communicator_(communicator), stream_(stream), spec_(spec) {}

  // Returns with its last kernels still queued on the stream. The tensors must not be empty.
  absl::Status Run(const Collective& collective, double divisor);

 private:
  absl::Status Reduce(const Collective& collective, double divisor);
  absl::Status ReduceByPieces(const Collective& collective, double divisor);
  absl::Status Encode(const Tensor& wire, const Tensor& input, ReduceOp op);
  absl::Status Allgather(const Collective& collective);

  Communicator& communicator_;
  cuda::Stream& stream_;
  const GroupSpec& spec_;
  std::shared_ptr<void> scratch_;
  size_t scratch_bytes_ = 0;
};

}  // namespace lightship::collective
