#include "lib/collective/kernels.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "lib/collective/kernels/avx2.h"
#include "lib/collective/kernels/portable.h"
#include "tests/collective/values.h"

namespace lightship::collective {
namespace {

using test::Values;
using enum DataType;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kFloatTypes = {kFloat16, kBFloat16, kFloat32, kFloat64};
// Some whole vectors of every type, and a tail.
constexpr size_t kCount = 77;

Values RandomBits(DataType type, size_t count, std::mt19937& random) {
  Values values(type, count);
  for (uint8_t& byte : values.bytes()) {
    // Many zeros and ones make for equal operands, subnormals and NaNs.
    const std::array<uint8_t, 4> choices = {0, 0xFF, 0x80, static_cast<uint8_t>(random())};
    byte = choices[std::min<size_t>(random() % 6, 3)];
  }
  return values;
}

Values EveryValue(DataType half) {
  Values values(half, 1 << 16);
  auto* bits = static_cast<uint16_t*>(values.tensor().data());
  std::iota(bits, bits + (1 << 16), 0);
  return values;
}

bool Gives(DataType type, ReduceOp op, double a, double b, double expected) {
  Values out(type, kCount, {a});
  Reduce(out.tensor(), out.tensor(), Values(type, kCount, {b}).tensor(), op);
  return out == Values(type, kCount, {expected});
}

// Checks every finite value against its definition, and the rounding just below, at and just above
// the midpoint to the next one.
template <typename Half>
void CheckConversions(int fraction_bits, int bias) {
  const auto value_of = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  };
  const int infinity = (2 * bias + 1) << fraction_bits;
  for (int bits = 0; bits < infinity; ++bits) {
    for (const int sign : {0, 0x8000}) {
      const auto value = static_cast<float>(value_of(bits) * (sign != 0 ? -1 : 1));
      const float middle =
          std::copysign(static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2), value);
      const int here = sign | bits;
      ASSERT_EQ(Half{static_cast<uint16_t>(here)}.ToFloat(), value);
      ASSERT_EQ(Half::FromFloat(value).bits, here);
      ASSERT_EQ(Half::FromFloat(std::nextafter(middle, 0.0F)).bits, here);
      ASSERT_EQ(Half::FromFloat(middle).bits, here + bits % 2);
      ASSERT_EQ(Half::FromFloat(std::nextafter(middle, 2 * middle)).bits, here + 1);
    }
  }
  EXPECT_EQ(Half::FromFloat(std::numeric_limits<float>::max()).ToFloat(), kInf);
  EXPECT_EQ(Half::FromFloat(-std::numeric_limits<float>::infinity()).ToFloat(), -kInf);
  for (const uint32_t nan : {0x7F80'0001U, 0x7FFF'FFFFU, 0xFFFF'FFFFU}) {
    EXPECT_TRUE(std::isnan(Half::FromFloat(std::bit_cast<float>(nan)).ToFloat()));
  }
}

TEST(Kernels, Float16RoundsToNearestEven) { CheckConversions<Float16>(10, 15); }
TEST(Kernels, BFloat16RoundsToNearestEven) { CheckConversions<BFloat16>(7, 127); }

TEST(Kernels, NanWinsUnderEveryOperation) {
  for (const DataType type : kFloatTypes) {
    for (const ReduceOp op : test::kAllOps) {
      EXPECT_TRUE(Gives(type, op, -kNan, 1, kNan)) << NameOf(type);
      EXPECT_TRUE(Gives(type, op, kInf, kNan, kNan)) << NameOf(type);
    }
    EXPECT_TRUE(Gives(type, ReduceOp::kSum, kInf, -kInf, kNan)) << NameOf(type);
  }
}

TEST(Kernels, NegativeZeroIsTheLesser) {
  for (const DataType type : kFloatTypes) {
    for (const double zero : {0.0, -0.0}) {
      EXPECT_TRUE(Gives(type, ReduceOp::kMax, zero, -zero, 0.0)) << NameOf(type);
      EXPECT_TRUE(Gives(type, ReduceOp::kMin, zero, -zero, -0.0)) << NameOf(type);
    }
  }
}

TEST(Kernels, IntegerSumsWrap) {
  EXPECT_TRUE(Gives(kUInt8, ReduceOp::kSum, 200, 100, 44));
  EXPECT_TRUE(Gives(kInt32, ReduceOp::kSum, 0x1p31 - 1, 1, -0x1p31));
  EXPECT_TRUE(Gives(kInt64, ReduceOp::kSum, 0x1p62, 0x1p62, -0x1p63));
}

TEST(Kernels, IdentityChangesNothing) {
  for (const DataType type : test::kAllTypes) {
    const bool is_float = std::ranges::count(kFloatTypes, type) > 0;
    const double most = is_float ? kInf : type == kInt64 ? 0x1p63 - 1024 : 0x1p31 - 1;
    Values values(type, kCount, {0, 1, -1, most, -most - 1});
    for (const ReduceOp op : test::kAllOps) {
      Values out(type, kCount, {7});
      FillIdentity(out.tensor(), op);
      Reduce(out.tensor(), values.tensor(), out.tensor(), op);
      EXPECT_TRUE(out == values) << NameOf(type) << " " << static_cast<int>(op);
    }
  }
}

TEST(Kernels, IntegerDivisionIsExactTruncatesAndSaturates) {
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  std::vector<int64_t> values = {7, -7, kMax - 1};
  Divide(Tensor(values), Tensor(values), 2);
  EXPECT_EQ(values, (std::vector<int64_t>{3, -3, kMax / 2}));
  Divide(Tensor(values), Tensor(values), 0.4);
  EXPECT_EQ(values, (std::vector<int64_t>{7, -7, kMax}));
}

class Vectorised : public testing::Test {
 protected:
  void SetUp() override {
    if (!avx2::Supported()) GTEST_SKIP() << "this processor lacks AVX2 or F16C";
  }

  static bool ReducesAlike(Values a, Values b, ReduceOp op) {
    Values fast = a;
    EXPECT_GT(avx2::Reduce(Values(a).tensor(), a.tensor(), b.tensor(), op), 0);
    Reduce(fast.tensor(), a.tensor(), b.tensor(), op);
    portable::Reduce(a.tensor(), b.tensor(), a.tensor(), op);
    return fast == a;
  }

  static bool DividesAlike(DataType to, Values in, double divisor) {
    Values fast(to, in.tensor().count());
    Values plain = fast;
    EXPECT_GT(avx2::Divide(Values(fast).tensor(), in.tensor(), divisor), 0);
    Divide(fast.tensor(), in.tensor(), divisor);
    portable::Divide(plain.tensor(), in.tensor(), divisor);
    return fast == plain;
  }

  std::mt19937 random_{1};
};

TEST_F(Vectorised, ReducesAsThePortableKernelsDo) {
  for (const DataType type : test::kAllTypes) {
    for (const ReduceOp op : test::kAllOps) {
      Values a = SizeOf(type) == 2 ? EveryValue(type) : RandomBits(type, 10'007, random_);
      EXPECT_TRUE(ReducesAlike(a, RandomBits(type, a.tensor().count(), random_), op))
          << NameOf(type) << " " << static_cast<int>(op);
    }
  }
}

TEST_F(Vectorised, DividesAsThePortableKernelsDo) {
  for (const double divisor : {3.0, 110.0, 0.3, 1e-50, 1e50}) {
    EXPECT_TRUE(DividesAlike(kFloat64, RandomBits(kFloat64, 10'007, random_), divisor));
    for (const DataType type : {kFloat16, kBFloat16, kFloat32}) {
      EXPECT_TRUE(DividesAlike(type, RandomBits(kFloat32, 10'007, random_), divisor));
    }
    for (const DataType half : {kFloat16, kBFloat16}) {
      EXPECT_TRUE(DividesAlike(half, EveryValue(half), divisor));
      EXPECT_TRUE(DividesAlike(kFloat32, EveryValue(half), divisor));
    }
  }
}

TEST_F(Vectorised, ConvertsEvery16BitValueAndEveryRoundingBoundaryAlike) {
  // Rounding looks at the top 20 bits of an fp32, and at whether any of the rest is set.
  Values floats(kFloat32, 3 << 20);
  auto* bits = static_cast<uint32_t*>(floats.tensor().data());
  for (uint32_t top = 0; top < 1 << 20; ++top) {
    for (const uint32_t rest : {0, 1, 0xFFF}) *bits++ = top << 12 | rest;
  }
  for (const DataType half : {kFloat16, kBFloat16}) {
    EXPECT_TRUE(DividesAlike(kFloat32, EveryValue(half), 1)) << NameOf(half);
    EXPECT_TRUE(DividesAlike(half, floats, 1)) << NameOf(half);
  }
}

}  // namespace
}  // namespace lightship::collective
