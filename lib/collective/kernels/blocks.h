#pragma once

#include <cmath>
#include <cstddef>
#include <cstring>

// The kernels behind quantization.h, each for one whole block.
namespace lightship::collective {

inline float ScaleOf(const std::byte* block) {
  float scale = 0;
  std::memcpy(&scale, block, sizeof scale);
  return scale;
}

inline bool IsMarked(const std::byte* block) { return std::signbit(ScaleOf(block)); }

constexpr int HighestCode(int bits) { return (1 << (bits - 1)) - 1; }

// The scale by which `code` stands for `magnitude`, but never for infinity.
inline float ScaleFor(float magnitude, int code) {
  const float scale = magnitude / static_cast<float>(code);
  return std::isinf(scale * static_cast<float>(code)) ? std::nextafter(scale, 0.0F) : scale;
}

// These define the results, down to the bit.
namespace portable {
void EncodeBlock(std::byte* block, float* values, int bits);
void DecodeBlock(float* values, const std::byte* block, int bits, bool add);
}  // namespace portable

// These return false, and do nothing, on a processor without AVX2. They leave the rare blocks to
// the portable kernels too.
namespace avx2 {
bool EncodeBlock(std::byte* block, float* values, int bits);
bool DecodeBlock(float* values, const std::byte* block, int bits, bool add);
}  // namespace avx2

}  // namespace lightship::collective
