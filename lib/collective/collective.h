#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lightship/process_group.h"
#include "lightship/tensor.h"

namespace lightship::collective {

enum class Kind : uint8_t { kAllreduce, kAllgather, kReduceScatter, kBroadcast, kBarrier };

class GpuCall;

// Which thread puts a collective by NCCL on the GPU.
enum class LaunchBy : uint8_t {
  // The backend's, once the hosts have compared their calls. The caller never blocks.
  kBackend,
  // The caller's, so that it has its place among the kernels of other libraries' communicators.
  // The hosts compare their calls meanwhile. It has no weight.
  kCaller,
  // The same, but the hosts exchange nothing. The caller must know that the ranks' calls match, and
  // trust the result only once a later collective of the group has succeeded on the hosts.
  kCallerUnchecked,
};

// A rank's error feedback in a quantized allreduce.
struct Feedback {
  // For some consecutive values. `before` is added to this rank's term, even if it is no
  // contributor. `after` is as long, and gets what the rank's rounding has lost.
  struct Range {
    size_t offset = 0;
    std::span<const float> before;
    std::vector<float> after;
  };
  std::vector<Range> ranges;  // In order, and not overlapping.
  bool finite = true;         // Set to whether the whole result is, which is the same on all ranks.
};

// One call on a ProcessGroup. An in-place collective has the same input and output.
struct Collective {
  Kind kind = Kind::kBarrier;
  Tensor input;
  Tensor output;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  std::optional<double> weight;
  // 8 or 4 for an allreduce whose values are rounded to so many bits on the way. It sums or
  // averages floats of up to 32 bits, and never goes by NCCL. A group of one rounds nothing.
  int bits = 0;
  Feedback* feedback = nullptr;  // Optional with `bits`. It must last as long as the tensors.
  // For tensors on a GPU. Those that do not go by NCCL are staged through the host.
  bool by_nccl = false;
  LaunchBy launch = LaunchBy::kBackend;
  std::shared_ptr<GpuCall> gpu_call;
};

// A collective's position in the run. Calls at different positions do not match, even if their
// signatures are equal.
struct CallPosition {
  uint64_t step = 0;
  bool between_steps = false;
  uint32_t number = 0;  // Counts the group's collectives from 1, since the last verdict.

  friend bool operator==(const CallPosition&, const CallPosition&) = default;
};

// What all ranks must agree on in a call. Fields that its kind has no use for keep their defaults.
struct Signature {
  Kind kind = Kind::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  DataType type = DataType::kFloat32;
  bool weighted = false;
  int32_t root = 0;
  uint64_t count = 0;  // Of the input.
  bool by_nccl = false;
  int bits = 0;

  friend bool operator==(const Signature&, const Signature&) = default;
};

Signature SignatureOf(const Collective& collective);

// The type to reduce in. The sum behind an average must not overflow, or round at every hop.
DataType AccumulatorFor(const Collective& collective);

// In a group of one, every collective is a copy, and only a weight can change a value.
double DivisorAlone(const Collective& collective);

// InvalidArgument, with the remedy, for a null or misaligned pointer, an unknown type or kind of
// device, or a size that overflows. Calls no CUDA: CheckDevice does the rest.
absl::Status Validate(const Tensor& tensor);

// Checks the tensors and every rule that ProcessGroup states for the arguments.
absl::Status Validate(const Collective& collective, int rank, int size, int contributors);

// Such as "allreduce max, 1 x fp32". Two calls match exactly when their descriptions do.
std::string Describe(const Collective& collective);
std::string Describe(const Signature& signature);

// "the host" or such as "GPU 0".
std::string Describe(Device device);

// Such as "step 12, collective 3".
std::string Describe(const CallPosition& position);

}  // namespace lightship::collective
