#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "lib/collective/cuda/device_code.h"

// The 64-bit XXH3 hash of GPU memory, with the result that the xxHash library gives on the host. So
// replicas can compare their state wherever each keeps it.
//
// XXH3 takes a long input in blocks of 1 KiB. It adds each block into eight accumulators, and
// stirs them before the next. What a block adds does not depend on the accumulators, so one pass
// works that out for all blocks at once, and only the stirring is done in sequence.
namespace lightship::collective::cuda {

inline constexpr uint64_t kHashBlockBytes = 1024;
inline constexpr uint64_t kHashLanes = 8;
// The most blocks of one input that a launch takes.
inline constexpr uint64_t kHashBlocksAtOnce = 4096;
// A row of scratch memory has the accumulators, and then what each block adds to them.
inline constexpr uint64_t kHashRowWords = (1 + kHashBlocksAtOnce) * kHashLanes;

// A run of one input's blocks.
struct HashRun {
  const uint8_t* input;
  uint64_t bytes;  // Of the whole input.
  uint64_t seed;
  uint64_t first_block;
  uint64_t blocks;
  uint64_t* result;  // Set for the input's last run.
};

// The three passes are launched in this order, with the same runs. Run i uses row i.
enum class HashPass : uint8_t { kSumBlocks, kStir, kFinish };

struct HashArguments {
  std::array<HashRun, kMaxSpans> runs;
  std::array<uint64_t, 24> secret;  // XXH3's default one.
  uint64_t* rows;
  HashPass pass;
};

// The blocks that are stirred in. The last one is not, even if it is full.
constexpr uint64_t StirredBlocks(uint64_t bytes) {
  return bytes == 0 ? 0 : (bytes - 1) / kHashBlockBytes;
}

namespace device_code {

inline constexpr uint64_t kSmallPrime1 = 0x9E3779B1;
inline constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87;
inline constexpr uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
inline constexpr uint64_t kPrime3 = 0x165667B19E3779F9;

// A little-endian number of `count` bytes, at any address.
LIGHTSHIP_DEVICE uint64_t NumberAt(const uint8_t* at, int count = 8) {
  uint64_t value = 0;
  while (count-- > 0) value = value << 8 | at[count];
  return value;
}

LIGHTSHIP_DEVICE uint64_t Reversed(uint64_t value) {
  uint64_t reversed = 0;
  for (int i = 0; i < 8; ++i, value >>= 8) reversed = reversed << 8 | (value & 0xFF);
  return reversed;
}

// Eight bytes of the secret from `offset` on, with a seed mixed into its words.
LIGHTSHIP_DEVICE uint64_t Key(const HashArguments& a, uint64_t offset, uint64_t seed = 0) {
  const auto word = [&](uint64_t i) { return a.secret[i] + (i % 2 == 0 ? seed : 0 - seed); };
  const uint64_t shift = offset % 8 * 8;
  const uint64_t low = word(offset / 8);
  return shift == 0 ? low : low >> shift | word(offset / 8 + 1) << (64 - shift);
}

LIGHTSHIP_DEVICE uint64_t FoldedProduct(uint64_t x, uint64_t y) {
  const __uint128_t product = static_cast<__uint128_t>(x) * y;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

LIGHTSHIP_DEVICE uint64_t Avalanche(uint64_t h) {
  h = (h ^ h >> 37) * 0x165667919E3779F9;
  return h ^ h >> 32;
}

LIGHTSHIP_DEVICE uint64_t HashUpTo16(const HashArguments& a, const HashRun& run) {
  const uint8_t* in = run.input;
  const uint64_t n = run.bytes;
  if (n > 8) {
    const uint64_t low = NumberAt(in) ^ ((Key(a, 24) ^ Key(a, 32)) + run.seed);
    const uint64_t high = NumberAt(in + n - 8) ^ ((Key(a, 40) ^ Key(a, 48)) - run.seed);
    return Avalanche(n + Reversed(low) + high + FoldedProduct(low, high));
  }
  if (n >= 4) {
    constexpr uint64_t kFactor = 0x9FB21C651E98DF25;
    const uint64_t seed = run.seed ^ Reversed(run.seed & UINT32_MAX);
    uint64_t h = NumberAt(in, 4) << 32 | NumberAt(in + n - 4, 4);
    h ^= (Key(a, 8) ^ Key(a, 16)) - seed;
    h = (h ^ std::rotl(h, 49) ^ std::rotl(h, 24)) * kFactor;
    h = (h ^ ((h >> 35) + n)) * kFactor;
    return h ^ h >> 28;
  }
  uint64_t h = run.seed ^ Key(a, 56) ^ Key(a, 64);
  if (n > 0) {
    h = uint64_t{in[n / 2]} << 24 | uint64_t{in[0]} << 16 | n << 8 | in[n - 1];
    h ^= ((Key(a, 0) ^ Key(a, 4)) & UINT32_MAX) + run.seed;
  }
  h = (h ^ h >> 33) * kPrime2;
  h = (h ^ h >> 29) * kPrime3;
  return h ^ h >> 32;
}

LIGHTSHIP_DEVICE uint64_t HashUpTo240(const HashArguments& a, const HashRun& run) {
  const uint64_t n = run.bytes;
  const bool from_both_ends = n <= 128;
  const uint64_t terms = from_both_ends ? 2 * ((n + 31) / 32) : n / 16 + 1;
  uint64_t h = n * kPrime1;
  // Each term mixes 16 bytes of the input with 16 of the secret.
  for (uint64_t i = 0; i < terms; ++i) {
    uint64_t at = 16 * i;
    uint64_t key = 16 * i;
    if (from_both_ends) {
      at = i % 2 == 0 ? 8 * i : n - 8 * (i + 1);
    } else if (i >= 8) {
      if (i == 8) h = Avalanche(h);
      at = i + 1 == terms ? n - 16 : at;
      key = i + 1 == terms ? 119 : key - 125;
    }
    h += FoldedProduct(NumberAt(run.input + at) ^ (Key(a, key) + run.seed),
                       NumberAt(run.input + at + 8) ^ (Key(a, key + 8) - run.seed));
  }
  return Avalanche(h);
}

// What a stripe of 64 bytes adds to one accumulator: its own word, keyed, and its neighbour's.
LIGHTSHIP_DEVICE uint64_t StripeTerm(uint64_t own, uint64_t neighbour, uint64_t key) {
  const uint64_t keyed = own ^ key;
  return neighbour + (keyed & UINT32_MAX) * (keyed >> 32);
}

// A thread takes two neighbouring accumulators of one block.
LIGHTSHIP_DEVICE void SumBlocks(const HashArguments& a, const HashRun& run, uint64_t* row,
                                uint64_t thread) {
  const uint64_t block = thread / 4;
  const uint64_t lane = thread % 4 * 2;
  if (block >= run.blocks) return;
  const uint8_t* at = run.input + (run.first_block + block) * kHashBlockBytes + lane * 8;
  uint64_t even = 0;
  uint64_t odd = 0;
  const auto add = [&](uint64_t stripe, uint64_t x, uint64_t y) {
    even += StripeTerm(x, y, Key(a, 8 * (stripe + lane), run.seed));
    odd += StripeTerm(y, x, Key(a, 8 * (stripe + lane + 1), run.seed));
  };
  if (reinterpret_cast<uintptr_t>(at) % 8 == 0) {
    const auto* words = reinterpret_cast<const uint64_t*>(at);
    for (uint64_t i = 0; i < 16; ++i) add(i, words[8 * i], words[8 * i + 1]);
  } else {
    LIGHTSHIP_ROLLED
    for (uint64_t i = 0; i < 16; ++i) add(i, NumberAt(at + 64 * i), NumberAt(at + 64 * i + 8));
  }
  row[(1 + block) * kHashLanes + lane] = even;
  row[(1 + block) * kHashLanes + lane + 1] = odd;
}

LIGHTSHIP_DEVICE void Stir(const HashArguments& a, const HashRun& run, uint64_t* row,
                           uint64_t lane) {
  constexpr std::array<uint64_t, kHashLanes> kInitial = {
      0xC2B2AE3D,         kPrime1,     kPrime2, kPrime3, 0x85EBCA77C2B2AE63, 0x85EBCA77,
      0x27D4EB2F165667C5, kSmallPrime1};
  if (lane >= kHashLanes) return;
  const uint64_t key = Key(a, 128 + 8 * lane, run.seed);
  uint64_t h = run.first_block == 0 ? kInitial[lane] : row[lane];
  // Several sums are loaded at once, since the wait for each would take longer than its use.
  std::array<uint64_t, 16> sums{};
  for (uint64_t block = 0; block < run.blocks; block += sums.size()) {
    for (uint64_t i = 0; i < sums.size(); ++i) {
      if (block + i < run.blocks) sums[i] = row[(1 + block + i) * kHashLanes + lane];
    }
    for (uint64_t i = 0; i < sums.size(); ++i) {
      if (block + i >= run.blocks) continue;
      h += sums[i];
      h = (h ^ h >> 47 ^ key) * kSmallPrime1;
    }
  }
  row[lane] = h;
}

// Adds the last block's whole stripes and the input's last 64 bytes, and merges the accumulators.
LIGHTSHIP_DEVICE uint64_t HashLong(const HashArguments& a, const HashRun& run,
                                   const uint64_t* row) {
  const uint64_t start = StirredBlocks(run.bytes) * kHashBlockBytes;
  const uint64_t stripes = (run.bytes - 1 - start) / 64;
  uint64_t h = run.bytes * kPrime1;
  LIGHTSHIP_ROLLED
  for (uint64_t lane = 0; lane < kHashLanes; lane += 2) {
    uint64_t even = row[lane];
    uint64_t odd = row[lane + 1];
    LIGHTSHIP_ROLLED
    for (uint64_t i = 0; i <= stripes; ++i) {
      const uint8_t* at = run.input + (i < stripes ? start + 64 * i : run.bytes - 64) + 8 * lane;
      const uint64_t key = (i < stripes ? 8 * i : 121) + 8 * lane;
      const uint64_t x = NumberAt(at);
      const uint64_t y = NumberAt(at + 8);
      even += StripeTerm(x, y, Key(a, key, run.seed));
      odd += StripeTerm(y, x, Key(a, key + 8, run.seed));
    }
    h += FoldedProduct(even ^ Key(a, 11 + 8 * lane, run.seed),
                       odd ^ Key(a, 19 + 8 * lane, run.seed));
  }
  return Avalanche(h);
}

LIGHTSHIP_DEVICE void Hash(const HashArguments& a, Place place) {
  const HashRun run = a.runs[place.span];
  uint64_t* row = a.rows + place.span * kHashRowWords;
  if (a.pass == HashPass::kSumBlocks) return SumBlocks(a, run, row, place.thread);
  if (a.pass == HashPass::kStir) return Stir(a, run, row, place.thread);
  if (place.thread > 0 || run.result == nullptr) return;
  *run.result = run.bytes <= 16    ? HashUpTo16(a, run)
                : run.bytes <= 240 ? HashUpTo240(a, run)
                                   : HashLong(a, run, row);
}

}  // namespace device_code
}  // namespace lightship::collective::cuda
