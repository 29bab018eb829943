#include "lib/collective/gloo/quantized_allreduce.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ranges>
#include <utility>

#include "lib/collective/kernels.h"
#include "lib/collective/kernels/dispatch.h"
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
// A tensor goes piece by piece, which bounds the scratch memory. On a long link all of a piece is
// on its way at once, so the delay counts only once for it.
constexpr size_t kPieceValues = size_t{16} << 20;

// These two are each rank's own affair. A rank leads by so many chunks, and by as many more as a
// link of this rate would hold in a round trip.
constexpr size_t kLeastLead = 8;
constexpr double kBytesPerSecond = 10e9 / 8;

template <typename T>
std::span<T> AtLeast(std::vector<T>& memory, size_t count) {
  if (memory.size() < count) memory = std::vector<T>(count);
  return {memory.data(), count};
}

// Calls `visit` with each of the feedback's ranges that reaches into `values`, which start at
// `offset` in the tensor. It also gets those of the values, and where in the range they start.
template <typename Visitor>
void ForEachOverlap(Feedback* feedback, size_t offset, std::span<float> values, Visitor visit) {
  if (feedback == nullptr) return;
  const auto end_of = [](const Feedback::Range& range) {
    return range.offset + range.after.size();
  };
  const size_t end = offset + values.size();
  for (auto range = std::ranges::upper_bound(feedback->ranges, offset, {}, end_of);
       range != feedback->ranges.end() && range->offset < end; ++range) {
    const size_t first = std::max(offset, range->offset);
    const size_t count = std::min(end, end_of(*range)) - first;
    visit(*range, values.subspan(first - offset, count), first - range->offset);
  }
}

}  // namespace

QuantizedAllreduce::QuantizedAllreduce(Transport& transport, const GroupSpec& spec)
    : transport_(transport), spec_(spec) {}

void QuantizedAllreduce::Connect() {
  std::vector<int> peers(spec_.peers.size());
  std::ranges::transform(spec_.peers, peers.begin(), &GroupPeer::index);
  transport_.ConnectEarly(peers);
}

void QuantizedAllreduce::Run(const Collective& collective, double divisor) {
  const Tensor& tensor = collective.output;
  feedback_ = collective.feedback;
  bool finite = true;
  for (start_ = 0; start_ < tensor.count(); start_ += kPieceValues) {
    const Tensor piece = tensor.Slice(start_, std::min(kPieceValues, tensor.count() - start_));
    sums_ = piece.type() == DataType::kFloat32 ? std::span(ElementsOf<float>(piece), piece.count())
                                               : AtLeast(widened_, piece.count());
    if (spec_.rank < spec_.contributors) {
      Divide(Tensor(sums_), piece, 1);
    } else {
      FillIdentity(Tensor(sums_), ReduceOp::kSum);
    }
    finite = ReducePiece(piece, collective.bits, divisor) && finite;
  }
  if (feedback_ != nullptr) feedback_->finite = finite;
}

// Each stage handles a chunk as soon as the one before has brought it, so the link stays busy.
bool QuantizedAllreduce::ReducePiece(const Tensor& piece, int bits, double divisor) {
  Plan(piece.count(), bits);
  PostReceives(bits);
  bool finite = true;
  const auto decode = [&](const Edge::End& range) {
    const std::span<float> values = AtLeast(decoded_, range.count);
    finite = Dequantize(values, ResultOf(range, bits), bits) && finite;
    Divide(piece.Slice(range.offset, range.count), Tensor(values), divisor);
  };
  const auto take_results = [&](std::vector<Edge>& edges) {
    for (Edge& edge : edges) {
      if (Arrives(edge.upper)) decode(edge.upper);
    }
  };

  const size_t chunks = levels_.front().size();
  const size_t lead = Lead(bits);
  for (size_t level = 0; level < levels_.size(); ++level) {
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
      if (level > 0) AddTerms(levels_[level - 1][chunk]);
      if (chunk >= lead) AddTerms(levels_[level][chunk - lead]);
      SendTerms(levels_[level][chunk]);
    }
  }
  for (size_t level = levels_.size(); level-- > 0;) {
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
      if (chunk >= lead) take_results(levels_[level][chunk - lead]);
      if (level + 1 < levels_.size()) {
        take_results(levels_[level + 1][chunk]);
      } else {
        AddTerms(levels_[level][chunk]);
        const Edge::End own = Chunk(0, chunk, piece.count());
        Round(ResultOf(own, bits), own, bits);
        decode(own);
      }
      SendResults(levels_[level][chunk], bits);
    }
  }
  std::ranges::for_each(levels_.front(), take_results);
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

// How many chunks this rank sends beyond those that it has received. With no limit the connections
// that share a link take unequal parts of it, and leave it idle while the slowest finishes.
size_t QuantizedAllreduce::Lead(int bits) const {
  const std::optional<Duration> round_trip = transport_.LongestRoundTrip();
  if (!round_trip) return std::numeric_limits<size_t>::max();
  const double travelling = std::chrono::duration<double>(*round_trip).count() * kBytesPerSecond;
  const size_t chunk_to_all = QuantizedBytes(kChunkValues, bits) * (spec_.size - 1);
  return kLeastLead + static_cast<size_t>(travelling) / chunk_to_all;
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

// The feedback is handled here, while the chunk is in the cache and the link is busy with others.
void QuantizedAllreduce::Round(std::span<std::byte> blocks, const Edge::End& chunk, int bits) {
  const std::span<float> values = sums_.subspan(chunk.offset, chunk.count);
  ForEachOverlap(feedback_, start_ + chunk.offset, values,
                 [](const Feedback::Range& range, std::span<float> part, size_t at) {
                   const Tensor before(const_cast<float*>(range.before.data()) + at, part.size());
                   Reduce(Tensor(part), Tensor(part), before, ReduceOp::kSum);
                 });
  Quantize(blocks, values, bits);
  ForEachOverlap(feedback_, start_ + chunk.offset, values,
                 [](Feedback::Range& range, std::span<float> part, size_t at) {
                   std::ranges::copy(part, range.after.data() + at);
                 });
}

void QuantizedAllreduce::SendTerms(std::vector<Edge>& edges) {
  for (const Edge& edge : edges) {
    Round(edge.upper.term, edge.upper, edge.bits);
    Send(edge.hop, edge.upper.term);
  }
}

// Waits for a message. Returns false if there is none, or if it has been taken before.
bool QuantizedAllreduce::Arrives(Edge::End& end) {
  if (end.count == 0 || std::exchange(end.taken, true)) return false;
  transport_.Wait(end.arrived);
  return true;
}

// The order is fixed, whichever term comes first, so that a retry gives the same sums.
void QuantizedAllreduce::AddTerms(std::vector<Edge>& edges) {
  for (Edge& edge : edges) {
    if (!Arrives(edge.lower)) continue;
    AddDequantized(sums_.subspan(edge.lower.offset, edge.lower.count), edge.lower.term, edge.bits);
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
