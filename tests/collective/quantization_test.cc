// The block format, and its two sets of kernels.

#include "lib/collective/quantization.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "lib/collective/kernels/avx2.h"
#include "lib/collective/kernels/blocks.h"

namespace lightship::collective {
namespace {

using Limits = std::numeric_limits<float>;
using ::testing::Each;

std::vector<float> Noise(size_t count, float scale, std::mt19937& random) {
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(count);
  for (float& value : values) value = scale * uniform(random);
  return values;
}

struct Rounded {
  Rounded(std::vector<float> values, int bits)
      : blocks(QuantizedBytes(values.size(), bits)),
        errors(std::move(values)),
        decoded(errors.size()) {
    Quantize(blocks, errors, bits);
    finite = Dequantize(decoded, blocks, bits);
  }

  std::vector<std::byte> blocks;
  std::vector<float> errors;
  std::vector<float> decoded;
  bool finite = false;
};

bool SameBits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::ranges::equal(std::as_bytes(std::span(a)), std::as_bytes(std::span(b)));
}

class Quantization : public ::testing::TestWithParam<int> {
 protected:
  const int bits_ = GetParam();
  std::mt19937 random_{7};
};
INSTANTIATE_TEST_SUITE_P(, Quantization, ::testing::Values(4, 8, 16));

TEST_P(Quantization, IsWithinHalfAStepOfEachBlocksOwnScaleAndKeepsWhatItLoses) {
  for (const size_t count : {0, 1, 127, 128, 129, 1000}) {
    std::vector<float> values = Noise(count, 1, random_);
    const auto scale_at = [](size_t i) { return std::pow(1e-3F, i / kBlockValues); };
    for (size_t i = 0; i < count; ++i) values[i] *= static_cast<float>(scale_at(i));
    const Rounded rounded(values, bits_);
    EXPECT_TRUE(rounded.finite);
    for (size_t i = 0; i < count; ++i) {
      ASSERT_EQ(rounded.errors[i], values[i] - rounded.decoded[i]) << i;
      ASSERT_LE(std::abs(rounded.errors[i]), 0.51 * scale_at(i) / HighestCode(bits_)) << i;
    }
  }
}

TEST_P(Quantization, KeepsNanAndInfinityInTheirPlaces) {
  std::vector<float> values = Noise(300, 1, random_);
  values[3] = Limits::quiet_NaN();
  values[70] = Limits::infinity();
  values[299] = -Limits::infinity();
  const Rounded rounded(values, bits_);
  EXPECT_FALSE(rounded.finite);
  for (size_t i = 0; i < values.size(); ++i) {
    const float step = 1.0F / static_cast<float>(HighestCode(bits_) - 1);
    EXPECT_THAT(rounded.decoded[i], ::testing::NanSensitiveFloatNear(values[i], 0.51F * step)) << i;
    EXPECT_LE(std::abs(rounded.errors[i]), step) << i;
  }
}

TEST_P(Quantization, MakesNoNanOrInfinityOfFiniteValues) {
  for (const float value : {0.0F, Limits::max(), Limits::min(), Limits::denorm_min()}) {
    const Rounded rounded({value, -value, 0}, bits_);
    EXPECT_TRUE(rounded.finite);
    EXPECT_NEAR(rounded.decoded[0], value, value / 100 + Limits::denorm_min());
    EXPECT_EQ(rounded.decoded[1], -rounded.decoded[0]);
    EXPECT_EQ(rounded.decoded[2], 0);
  }
}

// Otherwise the errors of rows that get no more gradient would stay subnormal, and slow, for good.
TEST_P(Quantization, DropsWhatIsTooSmallForAScale) {
  EXPECT_THAT(Rounded({Limits::denorm_min()}, bits_).errors, Each(0));
}

TEST_P(Quantization, GivesTheSameBitsWithAndWithoutVectors) {
  if (!avx2::Supported()) GTEST_SKIP() << "this processor has no AVX2";
  for (int exponent = -150; exponent <= 127; ++exponent) {
    std::vector<float> values = Noise(kBlockValues, std::ldexp(1.0F, exponent), random_);
    // With this largest value the scale is a power of two, and these are ties.
    if (exponent % 2 == 0 && exponent < 100) {
      values[0] = std::ldexp(static_cast<float>(HighestCode(bits_)), exponent);
      for (int i = 1; i < 12; ++i) values[i] = std::ldexp(static_cast<float>(i) - 6.5F, exponent);
    }
    values[12] = -0.0F;
    std::vector<float> twin = values;
    std::vector<std::byte> block(QuantizedBytes(1, bits_));
    std::vector<std::byte> twin_block(block.size());
    ASSERT_TRUE(avx2::EncodeBlock(block.data(), values.data(), bits_));
    portable::EncodeBlock(twin_block.data(), twin.data(), bits_);
    ASSERT_EQ(block, twin_block) << exponent;
    ASSERT_TRUE(SameBits(values, twin)) << exponent;
    for (const bool add : {true, false}) {
      ASSERT_TRUE(avx2::DecodeBlock(values.data(), block.data(), bits_, add));
      portable::DecodeBlock(twin.data(), block.data(), bits_, add);
      ASSERT_TRUE(SameBits(values, twin)) << exponent;
    }
  }
}

}  // namespace
}  // namespace lightship::collective
