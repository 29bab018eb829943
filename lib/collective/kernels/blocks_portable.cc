#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "lib/collective/kernels/blocks.h"
#include "lib/collective/quantization.h"

namespace lightship::collective::portable {
namespace {

using Codes = std::array<int16_t, kBlockValues>;

constexpr size_t kHalf = kBlockValues / 2;

void Pack(std::byte* to, const Codes& codes, int bits) {
  if (bits == 16) {
    std::memcpy(to, codes.data(), sizeof codes);
  } else if (bits == 8) {
    for (size_t i = 0; i < kBlockValues; ++i) to[i] = static_cast<std::byte>(codes[i]);
  } else {
    for (size_t i = 0; i < kHalf; ++i) {
      to[i] = static_cast<std::byte>((codes[i] & 0xF) | (codes[i + kHalf] << 4));
    }
  }
}

// The top `bits` of a byte, with their sign.
int16_t TopOf(std::byte byte, int bits) {
  return static_cast<int16_t>(static_cast<int8_t>(byte) >> (8 - bits));
}

Codes Unpack(const std::byte* from, int bits) {
  Codes codes;
  if (bits == 16) {
    std::memcpy(codes.data(), from, sizeof codes);
  } else if (bits == 8) {
    for (size_t i = 0; i < kBlockValues; ++i) codes[i] = TopOf(from[i], 8);
  } else {
    for (size_t i = 0; i < kHalf; ++i) {
      codes[i] = TopOf(from[i] << 4, 4);
      codes[i + kHalf] = TopOf(from[i], 4);
    }
  }
  return codes;
}

}  // namespace

void EncodeBlock(std::byte* block, float* values, int bits) {
  bool marked = false;
  float largest = 0;
  for (const float value : std::span(values, kBlockValues)) {
    marked = marked || !std::isfinite(value);
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  const int highest = HighestCode(bits);
  const int highest_finite = marked ? highest - 1 : highest;
  const auto limit = static_cast<float>(highest_finite);
  const float scale = ScaleFor(largest, highest_finite);

  Codes codes = {};
  for (size_t i = 0; i < kBlockValues; ++i) {
    float lacking = 0;
    if (std::isnan(values[i])) {
      codes[i] = static_cast<int16_t>(-highest - 1);
    } else if (std::isinf(values[i])) {
      codes[i] = static_cast<int16_t>(values[i] > 0 ? highest : -highest);
    } else if (scale > 0) {
      codes[i] = static_cast<int16_t>(std::rint(std::clamp(values[i] / scale, -limit, limit)));
      lacking = values[i] - static_cast<float>(codes[i]) * scale;
    }
    values[i] = lacking;
  }
  const float stored = marked ? -scale : scale;
  std::memcpy(block, &stored, sizeof stored);
  Pack(block + sizeof stored, codes, bits);
}

void DecodeBlock(float* values, const std::byte* block, int bits, bool add) {
  const bool marked = IsMarked(block);
  const float scale = std::abs(ScaleOf(block));
  const int highest = HighestCode(bits);
  const Codes codes = Unpack(block + sizeof scale, bits);
  for (size_t i = 0; i < kBlockValues; ++i) {
    const auto code = static_cast<float>(codes[i]);
    float value = code * scale;
    if (marked && codes[i] < -highest) value = std::numeric_limits<float>::quiet_NaN();
    if (marked && std::abs(codes[i]) == highest) {
      value = code * std::numeric_limits<float>::infinity();
    }
    values[i] = add ? values[i] + value : value;
  }
}

}  // namespace lightship::collective::portable
