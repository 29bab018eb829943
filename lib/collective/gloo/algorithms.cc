#include "lib/collective/gloo/algorithms.h"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>

#include <algorithm>
#include <cstring>

#include "lib/collective/kernels.h"
#include "lib/collective/kernels/dispatch.h"

namespace lightship::collective {
namespace {

// These sizes decide which messages are sent, so they are part of the frames' version.

// While the other ranks' inputs come to no more than this, each rank gets them all and reduces
// them.
constexpr size_t kGatherBytes = size_t{256} << 10;
// The largest message of a reduction's ring.
constexpr size_t kSegmentBytes = size_t{512} << 10;
// An allreduce goes piece by piece, which bounds its scratch memory and keeps it in the cache.
constexpr size_t kMaxPieceBytes = size_t{32} << 20;

std::span<std::byte> BytesOf(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data()), tensor.bytes()};
}

void Convert(const Tensor& out, const Tensor& in) { Divide(out, in, 1); }

Tensor PartOf(const Tensor& whole, int rank, int size) {
  const size_t count = whole.count() / size;
  return whole.Slice(rank * count, count);
}

}  // namespace

Tensor GlooAlgorithms::Scratch::Get(size_t count, DataType type) {
  if (bytes_.size() < count * SizeOf(type)) bytes_ = std::vector<std::byte>(count * SizeOf(type));
  return {bytes_.data(), count, type};
}

GlooAlgorithms::GlooAlgorithms(net::DataPort& data_port, const GroupSpec& spec,
                               const net::Cancellation& cancellation)
    : spec_(spec),
      transport_(data_port, spec, cancellation),
      context_(MakeGlooContext(transport_, spec)),
      quantized_(transport_, spec) {}

void GlooAlgorithms::Connect() {
  std::vector<int> peers;
  for (int distance = 1; distance < spec_.size; distance *= 2) {
    peers.insert(peers.end(), {spec_.RankAt(distance), spec_.RankAt(-distance)});
  }
  transport_.ConnectEarly(peers);
}

void GlooAlgorithms::Run(const Collective& collective, CallPosition position) {
  transport_.Begin(position, SignatureOf(collective));
  if (collective.bits != 0) quantized_.Connect();
  const bool all_have_input =
      collective.kind != Kind::kBroadcast && collective.kind != Kind::kBarrier;
  if (all_have_input && collective.bits == 0 &&
      collective.input.bytes() <= kGatherBytes / (spec_.size - 1)) {
    RunSmall(collective);
  } else {
    RunLarge(collective);
  }
}

double GlooAlgorithms::Rendezvous(const Collective& collective, CallPosition position) {
  transport_.Begin(position, SignatureOf(collective));
  Gather(Tensor(), collective.weight.value_or(0));
  return Divisor(collective);
}

void GlooAlgorithms::RunSmall(const Collective& collective) {
  Gather(collective.input, collective.weight.value_or(0));
  if (collective.kind == Kind::kAllgather) {
    for (int rank = 0; rank < spec_.size; ++rank) {
      Convert(PartOf(collective.output, rank, spec_.size), GatheredFrom(rank, collective.input));
    }
  } else if (collective.kind == Kind::kReduceScatter) {
    ReduceGathered(collective, spec_.rank * collective.output.count());
  } else {
    ReduceGathered(collective, 0);
  }
}

void GlooAlgorithms::RunLarge(const Collective& collective) {
  if (collective.weight) {
    Gather(Tensor(), *collective.weight);
  } else {
    gloo::BarrierOptions options(context_);
    gloo::barrier(options);
  }
  switch (collective.kind) {
    case Kind::kAllreduce:
      if (collective.bits != 0) return quantized_.Run(collective, Divisor(collective));
      return RingAllreduce(collective);
    case Kind::kAllgather:
      return RingAllgather(collective);
    case Kind::kReduceScatter:
      return RingReduceScatter(collective);
    case Kind::kBroadcast:
      return TreeBroadcast(collective);
    case Kind::kBarrier:
      return;
  }
}

// Bruck's allgather, which sends to the same ranks as the barrier does. Each message carries the
// blocks that its sender has and its receiver lacks.
void GlooAlgorithms::Gather(const Tensor& input, double weight) {
  const size_t block = 1 + (input.bytes() + sizeof(double) - 1) / sizeof(double);
  gathered_ = gather_memory_.Get(block * spec_.size, DataType::kFloat64);
  std::memcpy(BlockOf(spec_.rank), &weight, sizeof(weight));
  Contribute(GatheredFrom(spec_.rank, input), input, ReduceOp::kSum);

  Completions sent;
  Completions received;
  for (int distance = 1; distance < spec_.size; distance *= 2) {
    const size_t count = std::min(distance, spec_.size - distance) * block;
    transport_.Send(spec_.RankAt(distance), BytesOf(gathered_.Slice(0, count)), sent);
    transport_.Receive(spec_.RankAt(-distance), BytesOf(gathered_.Slice(distance * block, count)),
                       received);
    transport_.Wait(received);
    transport_.Wait(sent);
  }
}

std::byte* GlooAlgorithms::BlockOf(int rank) const {
  return BytesOf(PartOf(gathered_, spec_.RankAt(-rank), spec_.size)).data();
}

Tensor GlooAlgorithms::GatheredFrom(int rank, const Tensor& like) const {
  return {BlockOf(rank) + sizeof(double), like.count(), like.type()};
}

// Reduces in the order of the ranks, so that every rank gets the same rounding.
void GlooAlgorithms::ReduceGathered(const Collective& collective, size_t offset) {
  const Tensor& output = collective.output;
  const auto term = [&](int rank) {
    return GatheredFrom(rank, collective.input).Slice(offset, output.count());
  };
  const DataType type = AccumulatorFor(collective);
  const bool widen = type != output.type();
  const Tensor total = widen ? scratch_[0].Get(output.count(), type) : output;
  Convert(total, term(0));
  for (int rank = 1; rank < spec_.contributors; ++rank) {
    const Tensor next = widen ? scratch_[1].Get(output.count(), type) : term(rank);
    Convert(next, term(rank));
    Reduce(total, total, next, collective.op);
  }
  Divide(output, total, Divisor(collective));
}

double GlooAlgorithms::Divisor(const Collective& collective) const {
  if (collective.op != ReduceOp::kAverage) return 1;
  if (!collective.weight) return spec_.contributors;
  double total = 0;
  for (int rank = 0; rank < spec_.contributors; ++rank) {
    double weight = 0;
    std::memcpy(&weight, BlockOf(rank), sizeof(weight));
    total += weight;
  }
  return total == 0 ? 1 : total;
}

void GlooAlgorithms::RingAllreduce(const Collective& collective) {
  const Tensor& tensor = collective.output;
  const DataType type = AccumulatorFor(collective);
  const double divisor = Divisor(collective);
  // Gloo's ring wants two segments for each rank.
  const size_t stride = std::min(2 * kSegmentBytes * spec_.size, kMaxPieceBytes) / SizeOf(type);
  for (size_t offset = 0; offset < tensor.count(); offset += stride) {
    const Tensor piece = tensor.Slice(offset, std::min(stride, tensor.count() - offset));
    const Tensor total = type == piece.type() ? piece : scratch_[0].Get(piece.count(), type);
    Contribute(total, piece, collective.op);

    gloo::AllreduceOptions options(context_);
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::RING);
    options.setMaxSegmentSize(kSegmentBytes);
    WithType(type, [&]<typename T>(T) { options.setOutput(ElementsOf<T>(total), total.count()); });
    options.setReduceFunction(
        [type, op = collective.op](void* out, const void* a, const void* b, size_t count) {
          Reduce({out, count, type}, {const_cast<void*>(a), count, type},
                 {const_cast<void*>(b), count, type}, op);
        });
    gloo::allreduce(options);

    Divide(piece, total, divisor);
  }
}

// Gloo has no reduce-scatter for unbound buffers. Each part starts at the rank above its owner and
// collects a term at every hop. Two segments go at a time, so that one travels while the other is
// reduced.
void GlooAlgorithms::RingReduceScatter(const Collective& collective) {
  const size_t count = collective.output.count();
  const DataType type = AccumulatorFor(collective);
  const size_t stride = std::min(kSegmentBytes / SizeOf(type), (count + 1) / 2);
  for (size_t offset = 0; offset < count;) {
    std::array<Segment, 2> segments;
    for (size_t i = 0; i < segments.size(); ++i) {
      const size_t length = std::min(stride, count - offset);
      segments[i] = {.outgoing = scratch_[2 * i].Get(length, type),
                     .incoming = scratch_[2 * i + 1].Get(length, type),
                     .offset = offset};
      offset += length;
    }
    for (int hop = 0; hop < spec_.size; ++hop) {
      for (Segment& segment : segments) AdvanceSegment(collective, segment, hop);
    }
  }
}

void GlooAlgorithms::AdvanceSegment(const Collective& collective, Segment& segment, int hop) {
  const size_t count = segment.outgoing.count();
  const int owner = spec_.RankAt(-1 - hop);
  Tensor total = PartOf(collective.input, owner, spec_.size).Slice(segment.offset, count);
  if (hop > 0) transport_.Wait(segment.sent);
  if (!contributing() || total.type() != segment.outgoing.type()) {
    Contribute(segment.outgoing, total, collective.op);
    total = segment.outgoing;
  }
  if (hop > 0) {
    transport_.Wait(segment.received);
    Reduce(segment.outgoing, total, segment.incoming, collective.op);
    total = segment.outgoing;
  }
  if (owner == spec_.rank) {
    Divide(collective.output.Slice(segment.offset, count), total, Divisor(collective));
  } else {
    transport_.Send(spec_.RankAt(1), BytesOf(total), segment.sent);
    transport_.Receive(spec_.RankAt(-1), BytesOf(segment.incoming), segment.received);
  }
}

void GlooAlgorithms::RingAllgather(const Collective& collective) {
  Contribute(PartOf(collective.output, spec_.rank, spec_.size), collective.input, ReduceOp::kSum);
  gloo::AllgatherOptions options(context_);
  options.setOutput(ElementsOf<std::byte>(collective.output), collective.output.bytes());
  gloo::allgather(options);
}

void GlooAlgorithms::TreeBroadcast(const Collective& collective) {
  if (collective.output.count() == 0) return;
  gloo::BroadcastOptions options(context_);
  options.setOutput(ElementsOf<std::byte>(collective.output), collective.output.bytes());
  options.setRoot(collective.root);
  gloo::broadcast(options);
}

// Puts this rank's term in `to`, which may be `input` itself.
void GlooAlgorithms::Contribute(const Tensor& to, const Tensor& input, ReduceOp op) const {
  if (contributing()) {
    Convert(to, input);
  } else {
    FillIdentity(to, op);
  }
}

}  // namespace lightship::collective
