#include "lib/protocol/common/state_sketch.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "absl/numeric/int128.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// Ranks and lighthouses of different releases must agree on all of these.
constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;
constexpr size_t kRows = 12;
constexpr size_t kCellsInRow = 22;  // The last gets about one of the most names that a rank has.
constexpr size_t kSpelledBytes = 200;
constexpr size_t kBytesInWord = 7;
// A cell has the sum of the weights, then that for the checksums, and then those for the words.
constexpr size_t kFirstWord = 2;
constexpr size_t kSumsInCell = kFirstWord + (kSpelledBytes + kBytesInWord - 1) / kBytesInWord;
constexpr int kSketchEntries = kRows * kCellsInRow * kSumsInCell;
static_assert(kSketchEntries <= kMaxStateHashes);

// The arguments of these three, and their results, are less than kPrime.

uint64_t Plus(uint64_t a, uint64_t b) { return a + b >= kPrime ? a + b - kPrime : a + b; }

uint64_t Times(uint64_t a, uint64_t b) {
  const absl::uint128 product = absl::uint128(a) * b;
  return Plus(absl::Uint128Low64(product) & kPrime, absl::Uint128Low64(product >> 61));
}

uint64_t Inverse(uint64_t a) {
  uint64_t power = 1;
  for (uint64_t exponent = kPrime - 2; exponent > 0; exponent /= 2, a = Times(a, a)) {
    if (exponent % 2 == 1) power = Times(power, a);
  }
  return power;
}

uint64_t Negated(uint64_t a) { return a == 0 ? 0 : kPrime - a; }

uint64_t HashOfName(const std::string& name, uint64_t seed) {
  return XXH3_64bits_withSeed(name.data(), name.size(), seed);
}

uint64_t ChecksumOfName(const std::string& name) { return HashOfName(name, kRows) % kPrime; }

class SketchTable {
 public:
  // Takes a list or a sketch.
  explicit SketchTable(const HashList& hashes) : cells_(kRows * kCellsInRow) {
    if (IsSketch(hashes)) {
      auto next = hashes.begin();
      for (Cell& cell : cells_) {
        for (uint64_t& sum : cell) sum = (next++)->hash() % kPrime;
      }
      return;
    }
    for (const v1::StateHash& hash : hashes) {
      Add(base::Printable(hash.name(), kSpelledBytes),
          HashOfName(hash.name(), hash.hash()) % kPrime);
    }
  }

  HashList AsSketch() const {
    HashList sketch;
    sketch.Reserve(kSketchEntries);
    for (const Cell& cell : cells_) {
      for (const uint64_t sum : cell) sketch.Add()->set_hash(sum);
    }
    return sketch;
  }

  void Subtract(const SketchTable& other) {
    for (size_t cell = 0; cell < cells_.size(); ++cell) {
      for (size_t i = 0; i < kSumsInCell; ++i) {
        cells_[cell][i] = Plus(cells_[cell][i], Negated(other.cells_[cell][i]));
      }
    }
  }

  // Takes out a name that is alone in some cell, which may leave others alone in theirs.
  std::optional<std::string> TakeName() {
    for (const Cell& cell : cells_) {
      std::optional<std::string> name = LoneName(cell);
      if (!name) continue;
      Add(*name, Negated(cell[0]));
      return name;
    }
    return std::nullopt;
  }

  bool empty() const {
    return std::ranges::all_of(cells_, [](const Cell& cell) { return cell == Cell(); });
  }

 private:
  using Cell = std::array<uint64_t, kSumsInCell>;

  // `name` has up to kSpelledBytes.
  void Add(const std::string& name, uint64_t weight) {
    Cell terms = {1, ChecksumOfName(name)};
    for (size_t i = 0; i < name.size(); ++i) {
      const uint64_t byte = static_cast<unsigned char>(name[i]);
      terms[kFirstWord + i / kBytesInWord] |= byte << (8 * (i % kBytesInWord));
    }
    const size_t used = kFirstWord + (name.size() + kBytesInWord - 1) / kBytesInWord;
    for (size_t i = 0; i < used; ++i) terms[i] = Times(terms[i], weight);
    for (size_t row = 0; row < kRows; ++row) {
      const size_t place =
          std::min<size_t>(std::countr_zero(HashOfName(name, row)), kCellsInRow - 1);
      Cell& cell = cells_[row * kCellsInRow + place];
      for (size_t i = 0; i < used; ++i) cell[i] = Plus(cell[i], terms[i]);
    }
  }

  static std::optional<std::string> LoneName(const Cell& cell) {
    if (cell[0] == 0) return std::nullopt;
    const uint64_t inverse = Inverse(cell[0]);
    std::string name;
    for (size_t i = kFirstWord; i < kSumsInCell; ++i) {
      for (uint64_t word = Times(cell[i], inverse); word != 0; word >>= 8) {
        name += static_cast<char>(word & 0xff);
      }
    }
    const bool confirmed =
        name.size() <= kSpelledBytes && Times(cell[1], inverse) == ChecksumOfName(name);
    return confirmed ? std::optional(std::move(name)) : std::nullopt;
  }

  std::vector<Cell> cells_;
};

StateDifference DifferenceOfSketches(const HashList& a, const HashList& b) {
  // This is more than a message lists, and it bounds the work for a table that never empties.
  constexpr size_t kMostNames = 16;
  SketchTable table(a);
  table.Subtract(SketchTable(b));
  StateDifference difference;
  while (difference.names.size() < kMostNames) {
    std::optional<std::string> name = table.TakeName();
    if (!name) break;
    difference.names.push_back(*std::move(name));
  }
  std::ranges::sort(difference.names);
  difference.has_others = !table.empty();
  return difference;
}

StateDifference DifferenceOfLists(const HashList& a, const HashList& b) {
  std::map<std::string, uint64_t> unmatched;
  for (const v1::StateHash& hash : a) unmatched.emplace(hash.name(), hash.hash());
  for (const v1::StateHash& hash : b) {
    const auto [entry, added] = unmatched.emplace(hash.name(), hash.hash());
    if (!added && entry->second == hash.hash()) unmatched.erase(entry);
  }
  StateDifference difference;
  for (const auto& [name, hash] : unmatched) difference.names.push_back(name);
  return difference;
}

}  // namespace

HashList SketchOf(const HashList& hashes) { return SketchTable(hashes).AsSketch(); }

bool IsSketch(const HashList& hashes) {
  return hashes.size() == kSketchEntries && hashes[0].name().empty();
}

StateDifference DifferenceOf(const HashList& a, const HashList& b) {
  return IsSketch(a) || IsSketch(b) ? DifferenceOfSketches(a, b) : DifferenceOfLists(a, b);
}

}  // namespace lightship::protocol
