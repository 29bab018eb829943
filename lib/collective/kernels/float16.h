#pragma once

#include <bit>
#include <cstdint>

// Conversions of one 16-bit float, inline for the portable loops. A NaN stays one, and turns quiet.
namespace lightship::collective {

inline constexpr uint32_t kFloatSign = 0x8000'0000;
inline constexpr uint32_t kFloatInfinity = 0x7F80'0000;
inline constexpr uint32_t kFloatQuiet = 0x0040'0000;

// value / 2^shift, to the nearest with ties to even.
constexpr uint32_t ShiftRounding(uint32_t value, uint32_t shift) {
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

// Turns an fp16 exponent, once moved to its place in an fp32, into an fp32 exponent.
inline constexpr uint32_t kExponentGap = (127 - 15) << 23;

constexpr uint32_t HalfMagnitude(uint32_t magnitude) {
  if (magnitude > kFloatInfinity) return 0x7E00 | ((magnitude >> 13) & 0x3FF);
  if (magnitude >= std::bit_cast<uint32_t>(0x1p16F)) return 0x7C00;
  if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) {
    return ShiftRounding(magnitude - kExponentGap, 13);
  }
  if (magnitude < std::bit_cast<uint32_t>(0x1p-25F)) return 0;
  // Subnormal: a multiple of 2^-24.
  return ShiftRounding((magnitude & 0x7F'FFFF) | 0x80'0000, 126 - (magnitude >> 23));
}

constexpr uint16_t FloatToHalf(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>(((bits & kFloatSign) >> 16) | HalfMagnitude(bits & ~kFloatSign));
}

constexpr uint32_t FloatMagnitude(uint32_t half) {
  if (half > 0x7C00) return kFloatInfinity | kFloatQuiet | (half << 13);
  if (half == 0x7C00) return kFloatInfinity;
  if (half >= 0x0400) return (half << 13) + kExponentGap;
  return std::bit_cast<uint32_t>(static_cast<float>(half) * 0x1p-24F);
}

constexpr float HalfToFloat(uint16_t half) {
  return std::bit_cast<float>(((half & 0x8000U) << 16) | FloatMagnitude(half & 0x7FFFU));
}

constexpr uint16_t FloatToBFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool nan = (bits & ~kFloatSign) > kFloatInfinity;
  return static_cast<uint16_t>(nan ? (bits | kFloatQuiet) >> 16 : ShiftRounding(bits, 16));
}

constexpr float BFloatToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace lightship::collective
