#include "lib/collective/kernels/blocks.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <bit>

#include "lib/collective/kernels/avx2.h"
#include "lib/collective/quantization.h"

namespace lightship::collective::avx2 {
namespace {

constexpr size_t kHalf = kBlockValues / 2;

// Compared as integers, the magnitudes of floats keep their order, and NaN comes above infinity.
VECTORISED float LargestMagnitude(const float* values) {
  __m256i largest = _mm256_setzero_si256();
  for (size_t i = 0; i < kBlockValues; i += 8) {
    const __m256i bits = _mm256_castps_si256(_mm256_loadu_ps(values + i));
    largest = _mm256_max_epi32(largest, _mm256_and_si256(bits, _mm256_set1_epi32(0x7FFF'FFFF)));
  }
  __m128i four =
      _mm_max_epi32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
  four = _mm_max_epi32(four, _mm_srli_si128(four, 8));
  return std::bit_cast<float>(_mm_cvtsi128_si32(_mm_max_epi32(four, _mm_srli_si128(four, 4))));
}

// Returns the codes of 8 values in 16 bits each, and leaves in their place what those lack.
VECTORISED __m128i Round(float* values, float scale, float limit) {
  const __m256 exact = _mm256_loadu_ps(values);
  const __m256 scaled = _mm256_div_ps(exact, _mm256_set1_ps(scale));
  const __m256i codes = _mm256_cvtps_epi32(
      _mm256_min_ps(_mm256_max_ps(scaled, _mm256_set1_ps(-limit)), _mm256_set1_ps(limit)));
  const __m256 rounded = _mm256_mul_ps(_mm256_cvtepi32_ps(codes), _mm256_set1_ps(scale));
  _mm256_storeu_ps(values, _mm256_sub_ps(exact, rounded));
  return _mm_packs_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
}

// The same for 16 values, in a byte each.
VECTORISED __m128i RoundToBytes(float* values, float scale, float limit) {
  return _mm_packs_epi16(Round(values, scale, limit), Round(values + 8, scale, limit));
}

VECTORISED bool Encode(std::byte* block, float* values, int bits) {
  const float largest = LargestMagnitude(values);
  if (!std::isfinite(largest)) return false;
  const float scale = ScaleFor(largest, HighestCode(bits));
  if (scale == 0) {
    std::memset(block, 0, QuantizedBytes(kBlockValues, bits));
    std::memset(values, 0, kBlockValues * sizeof(float));
    return true;
  }
  const auto limit = static_cast<float>(HighestCode(bits));
  std::memcpy(block, &scale, sizeof scale);
  auto* codes = reinterpret_cast<__m128i_u*>(block + sizeof scale);
  if (bits == 16) {
    for (size_t i = 0; i < kBlockValues; i += 8) {
      _mm_storeu_si128(codes++, Round(values + i, scale, limit));
    }
  } else if (bits == 8) {
    for (size_t i = 0; i < kBlockValues; i += 16) {
      _mm_storeu_si128(codes++, RoundToBytes(values + i, scale, limit));
    }
  } else {
    const __m128i nibble = _mm_set1_epi8(0xF);
    for (size_t i = 0; i < kHalf; i += 16) {
      const __m128i low = _mm_and_si128(RoundToBytes(values + i, scale, limit), nibble);
      const __m128i high = _mm_and_si128(RoundToBytes(values + kHalf + i, scale, limit), nibble);
      _mm_storeu_si128(codes++, _mm_or_si128(low, _mm_slli_epi16(high, 4)));
    }
  }
  return true;
}

VECTORISED void Put(float* values, __m256i codes, float scale, bool add) {
  const __m256 decoded = _mm256_mul_ps(_mm256_cvtepi32_ps(codes), _mm256_set1_ps(scale));
  _mm256_storeu_ps(values, add ? _mm256_add_ps(_mm256_loadu_ps(values), decoded) : decoded);
}

VECTORISED void Decode(float* values, const std::byte* codes, float scale, int bits, bool add) {
  if (bits == 16) {
    for (size_t i = 0; i < kBlockValues; i += 8) {
      const __m128i words = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(codes + 2 * i));
      Put(values + i, _mm256_cvtepi16_epi32(words), scale, add);
    }
  } else if (bits == 8) {
    for (size_t i = 0; i < kBlockValues; i += 8) {
      Put(values + i, _mm256_cvtepi8_epi32(_mm_loadu_si64(codes + i)), scale, add);
    }
  } else {
    for (size_t i = 0; i < kHalf; i += 8) {
      const __m256i pairs = _mm256_cvtepi8_epi32(_mm_loadu_si64(codes + i));
      Put(values + i, _mm256_srai_epi32(_mm256_slli_epi32(pairs, 28), 28), scale, add);
      Put(values + kHalf + i, _mm256_srai_epi32(pairs, 4), scale, add);
    }
  }
}

}  // namespace

bool EncodeBlock(std::byte* block, float* values, int bits) {
  return Supported() && Encode(block, values, bits);
}

bool DecodeBlock(float* values, const std::byte* block, int bits, bool add) {
  if (!Supported() || IsMarked(block)) return false;
  Decode(values, block + sizeof(float), ScaleOf(block), bits, add);
  return true;
}

}  // namespace lightship::collective::avx2

#else

namespace lightship::collective::avx2 {

bool EncodeBlock(std::byte*, float*, int) { return false; }
bool DecodeBlock(float*, const std::byte*, int, bool) { return false; }

}  // namespace lightship::collective::avx2

#endif
