#include "lightship/tensor.h"

#include <array>

#include "lib/collective/kernels/float16.h"

namespace lightship {
namespace {

struct TypeInfo {
  const char* name;
  size_t size;
};

TypeInfo InfoOf(DataType type) {
  static constexpr std::array<TypeInfo, 8> kTypes = {{
      {"fp16", 2},
      {"bf16", 2},
      {"fp32", 4},
      {"fp64", 8},
      {"int32", 4},
      {"int64", 8},
      {"uint8", 1},
      {"bool", 1},
  }};
  const auto index = static_cast<size_t>(type);
  return index < kTypes.size() ? kTypes[index] : TypeInfo{"unknown", 0};
}

}  // namespace

size_t SizeOf(DataType type) { return InfoOf(type).size; }
const char* NameOf(DataType type) { return InfoOf(type).name; }

Float16 Float16::FromFloat(float value) { return {collective::FloatToHalf(value)}; }
float Float16::ToFloat() const { return collective::HalfToFloat(bits); }

BFloat16 BFloat16::FromFloat(float value) { return {collective::FloatToBFloat(value)}; }
float BFloat16::ToFloat() const { return collective::BFloatToFloat(bits); }

}  // namespace lightship
