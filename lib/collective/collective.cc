#include "lib/collective/collective.h"

#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/memory.h"

namespace lightship::collective {
namespace {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

const char* NameOf(Kind kind) {
  // clang-format off
  switch (kind) {
    case Kind::kAllreduce: return "allreduce";
    case Kind::kAllgather: return "allgather";
    case Kind::kReduceScatter: return "reduce-scatter";
    case Kind::kBroadcast: return "broadcast";
    case Kind::kBarrier: return "barrier";
  }
  // clang-format on
  return "unknown";
}

const char* NameOf(ReduceOp op) {
  // clang-format off
  switch (op) {
    case ReduceOp::kSum: return "sum";
    case ReduceOp::kAverage: return "average";
    case ReduceOp::kMax: return "max";
    case ReduceOp::kMin: return "min";
  }
  // clang-format on
  return "unknown";
}

bool Reduces(Kind kind) { return kind == Kind::kAllreduce || kind == Kind::kReduceScatter; }

uintptr_t AddressOf(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data()); }

absl::Status ValidateReduction(const Collective& collective) {
  if (collective.op > ReduceOp::kMin) {
    return Invalid("the operation has the unknown value ", static_cast<int>(collective.op),
                   "; use sum, average, max or min");
  }
  if (collective.op == ReduceOp::kAverage && collective.input.type() == DataType::kBool) {
    return Invalid("bool has no average; use max for \"any\" or min for \"all\"");
  }
  const DataType type = collective.input.type();
  if (collective.bits != 0 && (collective.op > ReduceOp::kAverage || type > DataType::kFloat32 ||
                               collective.kind != Kind::kAllreduce)) {
    return Invalid("only a sum or an average of fp16, bf16 or fp32 can be quantized");
  }
  if (!collective.weight) return absl::OkStatus();
  if (collective.op != ReduceOp::kAverage) {
    return Invalid("a weight was given with ", NameOf(collective.op),
                   "; leave it out, or use average");
  }
  if (!std::isfinite(*collective.weight) || *collective.weight < 0) {
    return Invalid("the weight is ", *collective.weight, "; it must be finite and not negative");
  }
  return absl::OkStatus();
}

struct Argument {
  const char* name;
  Tensor tensor;
};

// `whole` has one part for each rank, and `part` is either apart from it or this rank's part.
absl::Status ValidateParts(const Argument& whole, const Argument& part, int rank, int size) {
  RETURN_IF_ERROR(base::Annotate(Validate(whole.tensor), whole.name));
  RETURN_IF_ERROR(base::Annotate(Validate(part.tensor), part.name));
  if (whole.tensor.type() != part.tensor.type()) {
    return Invalid("the ", whole.name, " is ", NameOf(whole.tensor.type()), " but the ", part.name,
                   " is ", NameOf(part.tensor.type()), "; give both the same type");
  }
  if (whole.tensor.device() != part.tensor.device() &&
      (OnGpu(whole.tensor) || OnGpu(part.tensor))) {
    return Invalid("the ", whole.name, " is on ", Describe(whole.tensor.device()), " but the ",
                   part.name, " is on ", Describe(part.tensor.device()), "; put both on one");
  }
  if (whole.tensor.count() % size != 0 || whole.tensor.count() / size != part.tensor.count()) {
    return Invalid("the ", whole.name, " has ", whole.tensor.count(), " elements but needs ", size,
                   " x ", part.tensor.count(), ", the group's size times the ", part.name,
                   "'s; the size can change at every step");
  }
  const uintptr_t begin = AddressOf(whole.tensor);
  const uintptr_t at = AddressOf(part.tensor);
  const bool overlap = at < begin + whole.tensor.bytes() && begin < at + part.tensor.bytes();
  if (overlap && at != begin + rank * part.tensor.bytes()) {
    return Invalid("the ", part.name, " overlaps the ", whole.name, " but is not its part ", rank,
                   ", which is this rank's; pass that part or separate memory");
  }
  return absl::OkStatus();
}

absl::Status ValidateArguments(const Collective& collective, int rank, int size, int contributors) {
  const Argument input = {"input", collective.input};
  const Argument output = {"output", collective.output};
  if (Reduces(collective.kind)) RETURN_IF_ERROR(ValidateReduction(collective));
  switch (collective.kind) {
    case Kind::kAllreduce:
      return Validate(collective.input);
    case Kind::kAllgather:
      return ValidateParts(output, input, rank, size);
    case Kind::kReduceScatter:
      return ValidateParts(input, output, rank, size);
    case Kind::kBroadcast:
      if (collective.root < 0 || collective.root >= contributors) {
        return Invalid("the root is ", collective.root, "; it must be a contributor, from 0 to ",
                       contributors - 1);
      }
      return Validate(collective.input);
    case Kind::kBarrier:
      break;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const Tensor& tensor) {
  const size_t element = SizeOf(tensor.type());
  if (element == 0) {
    return Invalid("the tensor's type has the unknown value ", static_cast<int>(tensor.type()),
                   "; use fp16, bf16, fp32, fp64, int32, int64, uint8 or bool");
  }
  if (tensor.device().kind > Device::Kind::kCuda) {
    return Invalid("the tensor's kind of device is unknown; use the host or a CUDA GPU");
  }
  if (tensor.count() == 0) return absl::OkStatus();
  if (tensor.data() == nullptr) {
    return Invalid("the tensor has ", tensor.count(),
                   " elements but a null pointer; allocate it first");
  }
  if (tensor.count() > std::numeric_limits<ptrdiff_t>::max() / element ||
      AddressOf(tensor) + tensor.bytes() < AddressOf(tensor)) {
    return Invalid("the tensor's count of ", tensor.count(),
                   " is more than memory can hold; check for a negative length");
  }
  if (AddressOf(tensor) % element != 0) {
    return Invalid("the tensor is misaligned; put ", NameOf(tensor.type()),
                   " data at an address that is a multiple of ", element);
  }
  return absl::OkStatus();
}

absl::Status Validate(const Collective& collective, int rank, int size, int contributors) {
  return base::Annotate(ValidateArguments(collective, rank, size, contributors),
                        NameOf(collective.kind));
}

Signature SignatureOf(const Collective& collective) {
  Signature signature = {.kind = collective.kind};
  if (collective.kind == Kind::kBarrier) return signature;
  signature.type = collective.input.type();
  signature.count = collective.input.count();
  signature.by_nccl = collective.by_nccl;
  if (collective.kind == Kind::kBroadcast) signature.root = collective.root;
  if (Reduces(collective.kind)) {
    signature.op = collective.op;
    signature.weighted = collective.weight.has_value();
    signature.bits = collective.bits;
  }
  return signature;
}

DataType AccumulatorFor(const Collective& collective) {
  const DataType type = collective.input.type();
  if (collective.op != ReduceOp::kAverage) return type;
  if (type == DataType::kFloat16 || type == DataType::kBFloat16) return DataType::kFloat32;
  if (type == DataType::kUInt8 || type == DataType::kInt32) return DataType::kInt64;
  return type;
}

double DivisorAlone(const Collective& collective) {
  const double weight = collective.weight.value_or(0);
  return weight == 0 ? 1 : weight;
}

std::string Describe(const Signature& signature) {
  std::string text = NameOf(signature.kind);
  if (signature.kind == Kind::kBarrier) return text;
  if (signature.kind == Kind::kBroadcast) absl::StrAppend(&text, " from rank ", signature.root);
  if (Reduces(signature.kind)) {
    absl::StrAppend(&text, signature.weighted ? " weighted " : " ", NameOf(signature.op));
  }
  return absl::StrCat(text, ", ", signature.count, " x ", NameOf(signature.type),
                      signature.bits == 0 ? "" : absl::StrCat(" as int", signature.bits),
                      signature.by_nccl ? ", by NCCL" : "");
}

std::string Describe(Device device) {
  return device.kind == Device::Kind::kCpu ? "the host" : absl::StrCat("GPU ", device.index);
}

std::string Describe(const Collective& collective) { return Describe(SignatureOf(collective)); }

std::string Describe(const CallPosition& position) {
  return absl::StrCat("step ", position.step, position.between_steps ? " (between steps)" : "",
                      ", collective ", position.number);
}

}  // namespace lightship::collective
