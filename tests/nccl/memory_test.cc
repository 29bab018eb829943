// The GPU's kernels and copies against the host's.

#include "lib/collective/memory.h"

#include <random>

#include "lib/collective/kernels.h"
#include "tests/nccl/gpu.h"
#include "tests/support/status_matchers.h"

namespace lightship::test {
namespace {

using enum DataType;

// Any bits at all, so NaNs, infinities and subnormals too. Of a 16-bit type, every value.
Values AnyBits(DataType type, uint64_t seed) {
  Values values(type, 1 << 16);
  std::mt19937_64 random(seed);
  for (size_t i = 0; i < values.bytes().size(); ++i) {
    values.bytes()[i] = SizeOf(type) == 2 && seed == 0 ? (i / 2) >> (i % 2 * 8) : random();
  }
  return values;
}

TEST(GpuKernels, DivideGivesTheHostsBits) {
  const std::vector<std::pair<DataType, DataType>> pairs = {
      {kFloat16, kFloat16},  {kFloat16, kFloat32},  {kFloat32, kFloat16}, {kBFloat16, kBFloat16},
      {kBFloat16, kFloat32}, {kFloat32, kBFloat16}, {kFloat32, kFloat32}, {kFloat64, kFloat64},
      {kInt32, kInt64},      {kUInt8, kInt64},      {kInt64, kInt64},     {kInt64, kUInt8},
      {kInt64, kInt32}};
  for (const auto& [to, from] : pairs) {
    Values input = AnyBits(from, 0);
    const Array in(input, true);
    for (const double divisor : {1.0, 3.0, 0.1, 0x1p60, 1e-60}) {
      Values expected(to, 1 << 16);
      Array out(expected, true);
      collective::Divide(expected.tensor(), input.tensor(), divisor);
      collective::Arithmetic arithmetic;
      arithmetic.Divide(out.tensor(), in.tensor(), divisor);
      ASSERT_OK(arithmetic.Finish());
      EXPECT_TRUE(out.Read() == expected)
          << NameOf(from) << " / " << divisor << " as " << NameOf(to);
    }
  }
}

TEST(GpuKernels, AddGivesTheHostsBits) {
  for (const DataType type : {kFloat16, kBFloat16, kFloat32, kFloat64}) {
    Values expected = AnyBits(type, 0);
    Values term = AnyBits(type, 1);
    Array total(expected, true);
    const Array on_gpu(term, true);
    collective::Arithmetic arithmetic;
    arithmetic.Add(expected.tensor(), term.tensor());
    arithmetic.Add(total.tensor(), on_gpu.tensor());
    ASSERT_OK(arithmetic.Finish());
    EXPECT_TRUE(total.Read() == expected) << NameOf(type);
  }
}

}  // namespace
}  // namespace lightship::test
