#include "lib/collective/nccl/algorithms.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "lib/base/status_macros.h"

namespace lightship::collective {
namespace {

using cuda::Mapping;

// Bounds the scratch memory. All ranks must cut tensors alike, so a change needs a new version of
// the frames.
constexpr size_t kMaxWirePieceBytes = size_t{32} << 20;

bool Compares(ReduceOp op) { return op == ReduceOp::kMax || op == ReduceOp::kMin; }

// NCCL's maximum and minimum drop a NaN, so floats are compared as integers.
bool NeedsKeys(DataType type, ReduceOp op) { return Compares(op) && type <= DataType::kFloat64; }

DataType WireTypeFor(const Collective& collective) {
  const DataType type = collective.input.type();
  if (NeedsKeys(type, collective.op)) {
    return type == DataType::kFloat64 ? DataType::kInt64 : DataType::kInt32;
  }
  return AccumulatorFor(collective);
}

ReduceOp WireOpFor(const Collective& collective) {
  const bool any = collective.input.type() == DataType::kBool && collective.op == ReduceOp::kSum;
  return any ? ReduceOp::kMax : collective.op;
}

}  // namespace

absl::Status NcclAlgorithms::Run(const Collective& collective, double divisor) {
  if (collective.kind == Kind::kAllgather) return Allgather(collective);
  if (collective.kind == Kind::kBroadcast) {
    return communicator_.Broadcast(collective.output, collective.root);
  }
  return Reduce(collective, divisor);
}

absl::Status NcclAlgorithms::Reduce(const Collective& collective, double divisor) {
  const Tensor& output = collective.output;
  const bool scatter = collective.kind == Kind::kReduceScatter;
  // The identity must not be written over a reduce-scatter's input.
  if (WireTypeFor(collective) != output.type() ||
      (scatter && (spec_.contributors < spec_.size || output.type() == DataType::kBool))) {
    return ReduceByPieces(collective, divisor);
  }
  const ReduceOp op = WireOpFor(collective);
  if (scatter) {
    RETURN_IF_ERROR(communicator_.ReduceScatter(output, collective.input, op));
  } else {
    RETURN_IF_ERROR(Encode(output, output, op));
    RETURN_IF_ERROR(communicator_.Allreduce(output, op));
  }
  return stream_.Divide(output, output, divisor);
}

absl::Status NcclAlgorithms::ReduceByPieces(const Collective& collective, double divisor) {
  const Tensor& output = collective.output;
  const DataType type = WireTypeFor(collective);
  const ReduceOp op = WireOpFor(collective);
  const bool scatter = collective.kind == Kind::kReduceScatter;
  const size_t parts = scatter ? spec_.size : 1;
  // A power of two keeps every piece as well aligned as the first.
  const size_t stride =
      std::min(std::bit_floor(kMaxWirePieceBytes / SizeOf(type) / parts), output.count());
  ASSIGN_OR_RETURN(void* const scratch, communicator_.Scratch(stride * parts * SizeOf(type)));
  for (size_t offset = 0; offset < output.count(); offset += stride) {
    const size_t count = std::min(stride, output.count() - offset);
    const Tensor wire(scratch, count * parts, type);
    for (size_t part = 0; part < parts; ++part) {
      RETURN_IF_ERROR(Encode(wire.Slice(part * count, count),
                             collective.input.Slice(part * output.count() + offset, count), op));
    }
    const Tensor total = wire.Slice(scatter ? spec_.rank * count : 0, count);
    RETURN_IF_ERROR(scatter ? communicator_.ReduceScatter(total, wire, op)
                            : communicator_.Allreduce(total, op));
    const Tensor piece = output.Slice(offset, count);
    RETURN_IF_ERROR(NeedsKeys(output.type(), op) ? stream_.Map(Mapping::kFromKey, piece, total)
                                                 : stream_.Divide(piece, total, divisor));
  }
  return absl::OkStatus();
}

// Puts this rank's term in `wire`, which may be `input` itself.
absl::Status NcclAlgorithms::Encode(const Tensor& wire, const Tensor& input, ReduceOp op) {
  const int64_t largest = wire.type() == DataType::kInt64 ? INT64_MAX : INT32_MAX;
  const int64_t winner = op == ReduceOp::kMax ? largest : ~largest;
  if (spec_.rank >= spec_.contributors) {
    return Compares(op) ? stream_.Map(Mapping::kFill, wire, wire, ~winner) : stream_.Zero(wire);
  }
  if (NeedsKeys(input.type(), op)) return stream_.Map(Mapping::kToKey, wire, input, winner);
  if (input.type() == DataType::kBool) return stream_.Map(Mapping::kToFlag, wire, input);
  return stream_.Divide(wire, input, 1);
}

absl::Status NcclAlgorithms::Allgather(const Collective& collective) {
  Tensor input = collective.input;
  if (spec_.rank >= spec_.contributors) {
    input = collective.output.Slice(spec_.rank * input.count(), input.count());
    RETURN_IF_ERROR(stream_.Zero(input));
  }
  return communicator_.Allgather(collective.output, input);
}

}  // namespace lightship::collective
