// The GPU's kernels and copies against the host's.

#include "lib/collective/memory.h"

#include <xxhash.h>

#include <random>

#include "lib/collective/cuda/hash.h"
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

TEST(GpuKernels, ManyTensorsOfSeveralTypesShareLaunches) {
  std::vector<Array> arrays;
  std::vector<Values> expected;
  std::vector<collective::TensorPair> pairs;
  for (size_t i = 0; i < 150; ++i) {
    Values input(i < 140 ? kBFloat16 : kFloat64, i * i, {1, -7, 2.5 * static_cast<double>(i)});
    const Tensor tensor = arrays.emplace_back(input, true).tensor();
    pairs.push_back({tensor, tensor});
    collective::Divide(input.tensor(), input.tensor(), 3);
    expected.push_back(std::move(input));
  }
  collective::Arithmetic arithmetic;
  arithmetic.Divide(pairs, 3);
  ASSERT_OK(arithmetic.Finish());
  for (size_t i = 0; i < arrays.size(); ++i) EXPECT_TRUE(arrays[i].Read() == expected[i]) << i;
}

TEST(GpuKernels, HashesAreThoseOfTheHostsLibrary) {
  Values values(kUInt8, 9 << 20);
  std::mt19937_64 random(1);
  for (uint8_t& byte : values.bytes()) byte = random();
  const Array array(values, true);
  // Every short length, the edges of blocks, and inputs that take several launches.
  std::vector<size_t> lengths = {(9 << 20) - 8, (4 << 20) + 1, 4 << 20, (4 << 20) + 1025};
  for (size_t length = 0; length < 2200; ++length) lengths.push_back(length);
  std::vector<collective::cuda::HashInput> inputs;
  std::vector<uint64_t> expected;
  for (const size_t length : lengths) {
    for (const uint64_t seed : {uint64_t{0}, random()}) {
      const size_t offset = seed % 9;
      inputs.push_back({array.tensor().Slice(offset, length), seed});
      expected.push_back(XXH3_64bits_withSeed(values.bytes().data() + offset, length, seed));
    }
  }
  const std::vector<uint64_t> hashes = Require(collective::cuda::HashOnGpus(inputs));
  for (size_t i = 0; i < inputs.size(); ++i) {
    ASSERT_EQ(hashes[i], expected[i]) << inputs[i].tensor.count() << " bytes";
  }
}

}  // namespace
}  // namespace lightship::test
