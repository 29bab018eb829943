#include "lib/collective/quantization.h"

#include <algorithm>
#include <array>

#include "lib/base/invariant.h"
#include "lib/collective/kernels/blocks.h"

namespace lightship::collective {
namespace {

// Calls `visit` with the bytes and the values of each block. It always gets kBlockValues of those.
template <typename Byte, typename Visitor>
void ForEachBlock(std::span<Byte> blocks, std::span<float> values, int bits, Visitor visit) {
  INVARIANT(bits == 4 || bits == 8 || bits == 16);
  INVARIANT(blocks.size() == QuantizedBytes(values.size(), bits));
  Byte* block = blocks.data();
  for (; values.size() >= kBlockValues; values = values.subspan(kBlockValues)) {
    visit(block, values.data());
    block += QuantizedBytes(kBlockValues, bits);
  }
  if (values.empty()) return;
  std::array<float, kBlockValues> last = {};
  std::ranges::copy(values, last.begin());
  visit(block, last.data());
  std::copy_n(last.begin(), values.size(), values.begin());
}

bool Decode(std::span<float> values, std::span<const std::byte> blocks, int bits, bool add) {
  bool finite = true;
  ForEachBlock(blocks, values, bits, [&](const std::byte* block, float* out) {
    finite = finite && !IsMarked(block);
    if (!avx2::DecodeBlock(out, block, bits, add)) portable::DecodeBlock(out, block, bits, add);
  });
  return finite;
}

}  // namespace

void Quantize(std::span<std::byte> blocks, std::span<float> values, int bits) {
  ForEachBlock(blocks, values, bits, [bits](std::byte* block, float* in) {
    if (!avx2::EncodeBlock(block, in, bits)) portable::EncodeBlock(block, in, bits);
  });
}

bool Dequantize(std::span<float> values, std::span<const std::byte> blocks, int bits) {
  return Decode(values, blocks, bits, /*add=*/false);
}

void AddDequantized(std::span<float> sums, std::span<const std::byte> blocks, int bits) {
  Decode(sums, blocks, bits, /*add=*/true);
}

}  // namespace lightship::collective
