#include "lib/collective/gloo/quantized_allreduce.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "lib/collective/kernels.h"
#include "lib/collective/quantization.h"

namespace lightship::collective {
namespace {

// These sizes decide which messages are sent, so they are part of the frames' version.

// Up to this size a rank knows all the others, as GroupSpec says.
constexpr int kMostDirectRanks = 32;
// The longest hop of a larger group's tree whose codes are as narrow as the result's.
constexpr int kLongestNarrowHop = 2;
// The values in a message. They stay in the cache while they are summed and rounded.
constexpr size_t kChunkValues = size_t{64} << 10;
// A tensor goes piece by piece, which bounds the scratch memory. All of a piece is on its way at
// once, so the link's delay counts only once for it.
constexpr size_t kPieceValues = size_t{16} << 20;

template <typename T>
std::span<T> AtLeast(std::vector<T>& memory, size_t count) {
  if (memory.size() < count) memory = std::vector<T>(count);
  return {memory.data(), count};
}

}  // namespace

QuantizedAllreduce::QuantizedAllreduce(Transport& transport, const GroupSpec& spec)
    : transport_(transport), spec_(spec) {}

void QuantizedAllreduce::Run(const Collective& collective, double divisor) {
  const Tensor& tensor = collective.output;
  const bool contributing = spec_.rank < spec_.contributors;
  Feedback* feedback = collective.feedback;
  bool finite = true;
  for (size_t offset = 0; offset < tensor.count(); offset += kPieceValues) {
    const Tensor piece = tensor.Slice(offset, std::min(kPieceValues, tensor.count() - offset));
    // Rounding leaves its errors in place of the sums, which is where the feedback wants them.
    const std::span<float> sums = feedback != nullptr
                                      ? std::span(feedback->errors).subspan(offset, piece.count())
                                      : AtLeast(sums_, piece.count());
    if (feedback == nullptr) FillIdentity(Tensor(sums), ReduceOp::kSum);
    for (size_t at = 0; contributing && at < piece.count(); at += kChunkValues) {
      const size_t count = std::min(kChunkValues, piece.count() - at);
      const Tensor term(AtLeast(decoded_, count));
      const Tensor total(sums.subspan(at, count));
      Divide(term, piece.Slice(at, count), 1);
      Reduce(total, total, term, ReduceOp::kSum);
    }
    finite = ReducePiece(piece, sums, collective.bits, divisor) && finite;
  }
  if (feedback != nullptr) feedback->finite = finite;
}

// Each stage handles a chunk as soon as the one before has brought it, so the link stays busy.
bool QuantizedAllreduce::ReducePiece(const Tensor& piece, std::span<float> sums, int bits,
                                     double divisor) {
  Plan(piece.count(), bits);
  PostReceives(bits);
  bool finite = true;
  const auto decode = [&](const Edge::End& range) {
    const std::span<float> values = AtLeast(decoded_, range.count);
    finite = Dequantize(values, ResultOf(range, bits), bits) && finite;
    Divide(piece.Slice(range.offset, range.count), Tensor(values), divisor);
  };

  const size_t chunks = levels_.front().size();
  for (size_t level = 0; level < levels_.size(); ++level) {
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
      if (level > 0) AddTerms(levels_[level - 1][chunk], sums);
      SendTerms(levels_[level][chunk], sums);
    }
  }
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    AddTerms(levels_.back()[chunk], sums);
    const Edge::End own = Chunk(0, chunk, piece.count());
    Quantize(ResultOf(own, bits), sums.subspan(own.offset, own.count), bits);
    SendResults(levels_.back()[chunk], bits);
    decode(own);
  }
  for (size_t level = levels_.size(); level-- > 0;) {
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
      for (Edge& edge : levels_[level][chunk]) {
        if (edge.upper.count == 0) continue;
        transport_.Wait(edge.upper.arrived);
        decode(edge.upper);
      }
      if (level > 0) SendResults(levels_[level - 1][chunk], bits);
    }
  }
  for (; sending_ > 0; --sending_) transport_.Wait(sent_);
  return finite;
}

// A part's tree is the same on all ranks, in terms of the distance from a rank up to the owner.
void QuantizedAllreduce::Plan(size_t count, int bits) {
  const bool direct = spec_.size <= kMostDirectRanks;
  const size_t longest_part = (BlocksFor(count) + spec_.size - 1) / spec_.size * kBlockValues;
  const size_t chunks = (longest_part + kChunkValues - 1) / kChunkValues;
  const auto last = static_cast<unsigned>(spec_.size - 1);
  levels_.assign(direct ? 1 : std::bit_width(last), Level(chunks));
  size_t bytes = 0;
  for (int distance = 1; distance < spec_.size; ++distance) {
    const int level = direct ? 0 : std::countr_zero(static_cast<unsigned>(distance));
    const int hop = direct ? distance : 1 << level;
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
      const Edge edge = {.hop = hop,
                         .bits = direct || hop <= kLongestNarrowHop ? bits : 2 * bits,
                         .upper = Chunk(distance, chunk, count),
                         .lower = Chunk(distance - hop, chunk, count)};
      bytes += QuantizedBytes(edge.upper.count, edge.bits);
      bytes += QuantizedBytes(edge.lower.count, edge.bits);
      levels_[level][chunk].push_back(edge);
    }
  }
  std::span<std::byte> free = AtLeast(terms_, bytes);
  for (Edge& edge : levels_ | std::views::join | std::views::join) {
    for (Edge::End* end : {&edge.upper, &edge.lower}) {
      end->term = free.first(QuantizedBytes(end->count, edge.bits));
      free = free.subspan(end->term.size());
    }
  }
  AtLeast(results_, QuantizedBytes(count, bits));
}

// One chunk of the part whose owner is `distance` above this rank. It may be empty.
QuantizedAllreduce::Edge::End QuantizedAllreduce::Chunk(int distance, size_t chunk,
                                                        size_t count) const {
  const auto start_of = [&](size_t owner) {
    return std::min(count, BlocksFor(count) * owner / spec_.size * kBlockValues);
  };
  const size_t owner = spec_.RankAt(distance);
  const size_t end = start_of(owner + 1);
  const size_t offset = std::min(end, start_of(owner) + chunk * kChunkValues);
  return {.offset = offset, .count = std::min(kChunkValues, end - offset)};
}

// Their order must be that in which ReducePiece sends.
void QuantizedAllreduce::PostReceives(int bits) {
  for (Edge& edge : levels_ | std::views::join | std::views::join) {
    if (edge.lower.count == 0) continue;
    transport_.Receive(spec_.RankAt(-edge.hop), edge.lower.term, edge.lower.arrived);
  }
  for (Edge& edge : levels_ | std::views::reverse | std::views::join | std::views::join) {
    if (edge.upper.count == 0) continue;
    transport_.Receive(spec_.RankAt(edge.hop), ResultOf(edge.upper, bits), edge.upper.arrived);
  }
}

void QuantizedAllreduce::SendTerms(std::vector<Edge>& edges, std::span<float> sums) {
  for (const Edge& edge : edges) {
    Quantize(edge.upper.term, sums.subspan(edge.upper.offset, edge.upper.count), edge.bits);
    Send(edge.hop, edge.upper.term);
  }
}

// The order is fixed, whichever term comes first, so that a retry gives the same sums.
void QuantizedAllreduce::AddTerms(std::vector<Edge>& edges, std::span<float> sums) {
  for (Edge& edge : edges) {
    if (edge.lower.count == 0) continue;
    transport_.Wait(edge.lower.arrived);
    AddDequantized(sums.subspan(edge.lower.offset, edge.lower.count), edge.lower.term, edge.bits);
  }
}

void QuantizedAllreduce::SendResults(const std::vector<Edge>& edges, int bits) {
  for (const Edge& edge : edges) Send(-edge.hop, ResultOf(edge.lower, bits));
}

std::span<std::byte> QuantizedAllreduce::ResultOf(const Edge::End& range, int bits) {
  return std::span(results_).subspan(QuantizedBytes(range.offset, bits),
                                     QuantizedBytes(range.count, bits));
}

void QuantizedAllreduce::Send(int distance, std::span<std::byte> bytes) {
  if (bytes.empty()) return;
  ++sending_;
  transport_.Send(spec_.RankAt(distance), bytes, sent_);
}

}  // namespace lightship::collective
