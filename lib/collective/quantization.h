#pragma once

#include <cstddef>
#include <span>

// Rounding fp32 values to a few bits each. The loops use AVX2 where the processor has it, and give
// the same bits without.
//
// Values travel in blocks of kBlockValues, and the last block is filled up with zeros. A block is
// an fp32 scale and then a code for each value, in two's complement, which stands for the code
// times the scale. `bits` is the width of a code: 4, 8 or 16. With 4, byte i has value i in its low
// half and value i + 64 in its high half.
//
// A scale whose sign is set marks a block with a NaN or an infinity. There the lowest code is NaN,
// and the next one and the highest are the infinities.
namespace lightship::collective {

inline constexpr size_t kBlockValues = 128;

constexpr size_t BlocksFor(size_t values) { return (values + kBlockValues - 1) / kBlockValues; }

constexpr size_t QuantizedBytes(size_t values, int bits) {
  return BlocksFor(values) * (sizeof(float) + kBlockValues * bits / 8);
}

// Encodes `values`, and replaces each with what its code lacks, or with 0 if it is not finite. In
// all three calls, `blocks` has QuantizedBytes for the values.
void Quantize(std::span<std::byte> blocks, std::span<float> values, int bits);

// Decodes any bytes. Returns false if a block is marked as having a NaN or an infinity.
bool Dequantize(std::span<float> values, std::span<const std::byte> blocks, int bits);

// Adds the decoded values to `sums`.
void AddDequantized(std::span<float> sums, std::span<const std::byte> blocks, int bits);

}  // namespace lightship::collective
