#pragma once

#include "tests/nccl/gpu.h"
#include "tests/support/wait.h"

namespace lightship::test {

// A communicator that is not Lightship's, with none of its care. It launches on the compute stream.
struct RawCommunicator {
  static collective::cuda::NcclId MakeId() {
    collective::cuda::NcclId id{};
    Require(collective::cuda::LoadNccl())->make_id.call(&id);
    return id;
  }

  explicit RawCommunicator(const collective::cuda::NcclId& id = MakeId(), int rank = 0,
                           int size = 1) {
    collective::cuda::NcclConfig config;
    nccl.init.call(&comm, size, id, rank, &config);
    Settle();
  }

  collective::cuda::NcclResult State() {
    collective::cuda::NcclResult state{};
    nccl.get_state.call(comm, &state);
    return state;
  }
  void Settle() {
    Await("NCCL", [&] { return State() == collective::cuda::NcclResult::kSuccess; });
  }

  void Allreduce(void* data) {
    nccl.allreduce.call(data, data, 1, collective::cuda::NcclType::kFloat32, {}, comm,
                        ComputeStream().handle());
  }
  void Allreduce() { Allreduce(array.tensor().data()); }

  const collective::cuda::Nccl& nccl = *Require(collective::cuda::LoadNccl());
  const collective::cuda::Gpu::Scope scope{TheGpu()};
  Array array{{DataType::kFloat32, 1}, true};
  ncclComm* comm = nullptr;
};

}  // namespace lightship::test
