#include "client/src/state/sweep.h"

#include <algorithm>
#include <functional>
#include <span>
#include <tuple>
#include <utility>

namespace lightship::client {
namespace {

// Up to this size a tensor is taken for a counter, on which any other may depend.
constexpr uint64_t kCounterBytes = 64;
// A unit of several tensors advances by a multiple of this in its first.
constexpr uint64_t kGranule = 512;
// A tensor that cannot be cut in step with its unit comes whole at the start, if it is this small.
constexpr uint64_t kLargestOddBytes = 64 << 10;

// How many of the first tensor's bytes go with one of this one's, as for 16-bit weights beside
// 32-bit moments. 0 if the two cannot have as many elements.
uint64_t RatioOf(const Unit& unit, const Strand& strand) {
  const uint64_t ratio = unit[0].bytes / strand.bytes;
  return ratio * strand.bytes == unit[0].bytes && 8 % ratio == 0 ? ratio : 0;
}

// How many of a tensor's bytes come before `offset` in its unit.
uint64_t Before(const Unit& unit, const Strand& strand, uint64_t offset) {
  const uint64_t ratio = RatioOf(unit, strand);
  if (ratio != 0) return offset / ratio;
  return offset == 0 ? 0 : strand.bytes;
}

// Moves chunks from the front of `from` until they have `bytes`. A chunk is cut at a block's end.
Chunks TakeFront(Chunks& from, uint64_t bytes) {
  Chunks front;
  auto next = from.begin();
  while (next != from.end() && bytes > 0) {
    Chunk& part = front.emplace_back(*next);
    const uint64_t blocks = bytes / kBlockBytes + (bytes % kBlockBytes != 0 ? 1 : 0);
    if (blocks < kMaxChunkBytes) part.bytes = std::min<uint64_t>(part.bytes, blocks * kBlockBytes);
    bytes -= std::min<uint64_t>(bytes, part.bytes);
    next->offset += part.bytes;
    next->bytes -= part.bytes;
    if (next->bytes == 0) ++next;
  }
  from.erase(from.begin(), next);
  return front;
}

}  // namespace

uint64_t TotalOf(const std::vector<Strand>& strands) {
  uint64_t bytes = 0;
  for (const Strand& strand : strands) bytes += strand.bytes;
  return bytes;
}

std::vector<Unit> UnitsApart(std::vector<Strand> strands) {
  std::vector<Unit> units;
  units.reserve(strands.size());
  for (Strand& strand : strands) units.push_back({std::move(strand)});
  return units;
}

std::vector<Unit> UnitsAsUpdated(std::vector<Strand> strands) {
  std::vector<Unit> units;
  std::map<std::tuple<bool, uint64_t, std::string>, Unit> related;
  for (Strand& strand : strands) {
    const bool unnamed = strand.parameter.empty();
    Unit& unit = strand.bytes <= kCounterBytes
                     ? units.emplace_back()
                     : related[{unnamed, unnamed ? strand.count : 0, strand.parameter}];
    unit.push_back(std::move(strand));
  }
  for (auto& [key, all] : related) {
    std::ranges::stable_sort(all, std::greater(), &Strand::bytes);
    Unit unit;
    for (const Strand& strand : all) {
      const bool apart = RatioOf(all, strand) == 0 && strand.bytes > kLargestOddBytes;
      (apart ? units.emplace_back() : unit).push_back(strand);
    }
    units.push_back(std::move(unit));
  }
  return units;
}

Sweep::Sweep(std::vector<Unit> units, Place from) : units_(std::move(units)), next_(from) {
  // The state may have another layout than when an earlier sweep came to `from`.
  if (from.unit >= units_.size() || from.offset >= units_[from.unit][0].bytes) {
    next_ = {std::min(from.unit, units_.size()), 0};
  }
}

std::optional<Sweep::Batch> Sweep::Take(size_t compare_bytes, size_t fetch_bytes) {
  if (waiting_.empty()) {
    if (next_.unit == units_.size()) return std::nullopt;
    // A unit may have any number of tensors, and so more chunks than a request takes.
    const Batch fresh = Cut(compare_bytes);
    for (std::span rest = fresh.chunks; !rest.empty();) {
      const std::span some = rest.first(std::min(rest.size(), kMaxChunksPerRequest));
      waiting_.emplace(fresh.from, Batch{.from = fresh.from, .chunks = {some.begin(), some.end()}});
      rest = rest.subspan(some.size());
    }
  }
  Batch& first = waiting_.begin()->second;
  Batch batch = {first.differs, first.from,
                 TakeFront(first.chunks, first.differs ? fetch_bytes : UINT64_MAX)};
  if (first.chunks.empty()) waiting_.erase(waiting_.begin());
  handed_out_.insert(batch.from);
  return batch;
}

Sweep::Batch Sweep::Cut(size_t bytes) {
  Batch batch = {.from = next_, .chunks = {}};
  for (uint64_t taken = 0;
       taken < bytes && batch.chunks.size() < kMaxChunksPerRequest && next_.unit < units_.size();) {
    const Unit& unit = units_[next_.unit];
    const uint64_t granule = unit.size() == 1 ? kBlockBytes : kGranule;
    const uint64_t share = std::min<uint64_t>((bytes - taken) / unit.size(), kMaxChunkBytes);
    const uint64_t end =
        std::min(next_.offset + std::max(share / granule, uint64_t{1}) * granule, unit[0].bytes);
    for (const Strand& strand : unit) {
      const uint64_t offset = Before(unit, strand, next_.offset);
      const auto length = static_cast<uint32_t>(Before(unit, strand, end) - offset);
      if (length > 0) batch.chunks.push_back({strand.state, strand.tensor, offset, length});
      taken += length;
    }
    next_ = end == unit[0].bytes ? Place{next_.unit + 1, 0} : Place{next_.unit, end};
  }
  return batch;
}

void Sweep::Finish(const Batch& batch, Chunks differing) {
  GiveBack({.differs = true, .from = batch.from, .chunks = std::move(differing)});
}

void Sweep::GiveBack(Batch batch) {
  handed_out_.erase(handed_out_.find(batch.from));
  if (!batch.chunks.empty()) waiting_.emplace(batch.from, std::move(batch));
}

Sweep::Place Sweep::finished_up_to() const {
  Place place = next_;
  if (!waiting_.empty()) place = std::min(place, waiting_.begin()->first);
  if (!handed_out_.empty()) place = std::min(place, *handed_out_.begin());
  return place;
}

uint64_t Sweep::BytesBefore(Place place) const {
  uint64_t bytes = 0;
  for (size_t i = 0; i < place.unit; ++i) bytes += TotalOf(units_[i]);
  if (place.unit == units_.size()) return bytes;
  const Unit& unit = units_[place.unit];
  for (const Strand& strand : unit) bytes += Before(unit, strand, place.offset);
  return bytes;
}

}  // namespace lightship::client
