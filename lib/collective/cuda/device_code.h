#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "lib/collective/kernels/float16.h"
#include "lightship/tensor.h"

#ifdef __CUDACC__
#define LIGHTSHIP_DEVICE __device__ __forceinline__
#else
#define LIGHTSHIP_DEVICE inline
#endif

// What one thread of each GPU kernel does. scripts/ptx compiles it into kernels.ptx, and the tests
// compile it for the host. Threads share nothing, so the order in which they run does not matter.
namespace lightship::collective::cuda {

enum class Mapping : uint8_t {
  kDivide,   // As collective::Divide, with the same bits.
  kAdd,      // out += in, on floats of one type.
  kFill,     // out = `value`, on integers.
  kToFlag,   // A bool's byte as 0 or 1.
  kToKey,    // A float as an integer that sorts as it does, and a NaN as `value`.
  kFromKey,  // The reverse. The largest and the smallest integer give a NaN.
};

struct MapArguments {
  void* out;
  const void* in;
  uint64_t count;
  double divisor;
  int64_t value;
  DataType out_type;
  DataType in_type;
  Mapping mapping;
};

// Thread i adds |x|^p of its elements to totals[i], or for an infinite p keeps the largest |x|.
struct FoldArguments {
  double* totals;
  const void* in;
  uint64_t count;
  double p;
  DataType type;
};

namespace device_code {

LIGHTSHIP_DEVICE float LoadFloat(const void* in, DataType type, uint64_t i) {
  if (type == DataType::kFloat32) return static_cast<const float*>(in)[i];
  const uint16_t bits = static_cast<const uint16_t*>(in)[i];
  return type == DataType::kFloat16 ? HalfToFloat(bits) : BFloatToFloat(bits);
}

LIGHTSHIP_DEVICE int64_t LoadInteger(const void* in, DataType type, uint64_t i) {
  if (type == DataType::kInt64) return static_cast<const int64_t*>(in)[i];
  if (type == DataType::kInt32) return static_cast<const int32_t*>(in)[i];
  return static_cast<const uint8_t*>(in)[i];
}

LIGHTSHIP_DEVICE void StoreInteger(void* out, DataType type, uint64_t i, int64_t value) {
  const auto clamped = [value](int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
  };
  if (type == DataType::kInt64) {
    static_cast<int64_t*>(out)[i] = value;
  } else if (type == DataType::kInt32) {
    static_cast<int32_t*>(out)[i] = static_cast<int32_t>(clamped(INT32_MIN, INT32_MAX));
  } else {
    static_cast<uint8_t*>(out)[i] = static_cast<uint8_t>(clamped(0, UINT8_MAX));
  }
}

// Its own inverse: negative floats sort backwards.
template <typename Integer>
LIGHTSHIP_DEVICE Integer FlipNegative(Integer bits) {
  return bits < 0 ? bits ^ std::numeric_limits<Integer>::max() : bits;
}

LIGHTSHIP_DEVICE void MapInteger(const MapArguments& a, uint64_t i) {
  int64_t x = a.mapping == Mapping::kFill ? a.value : LoadInteger(a.in, a.in_type, i);
  if (a.mapping == Mapping::kToFlag) x = x != 0 ? 1 : 0;
  if (a.mapping == Mapping::kDivide && a.divisor != 1) {
    if (a.divisor >= 1 && a.divisor < 0x1p63 && a.divisor == std::floor(a.divisor)) {
      x /= static_cast<int64_t>(a.divisor);
    } else {
      const double quotient = static_cast<double>(x) / a.divisor;
      x = quotient >= 0x1p63    ? INT64_MAX
          : quotient <= -0x1p63 ? INT64_MIN
                                : static_cast<int64_t>(quotient);
    }
  }
  StoreInteger(a.out, a.out_type, i, x);
}

LIGHTSHIP_DEVICE void MapDouble(const MapArguments& a, uint64_t i) {
  int64_t bits = static_cast<const int64_t*>(a.in)[i];
  if (a.mapping == Mapping::kFromKey) bits = FlipNegative(bits);
  double x = std::bit_cast<double>(bits);
  if (a.mapping == Mapping::kToKey) {
    static_cast<int64_t*>(a.out)[i] = std::isnan(x) ? a.value : FlipNegative(bits);
    return;
  }
  if (a.mapping == Mapping::kDivide) x /= a.divisor;
  if (a.mapping == Mapping::kAdd) x += static_cast<const double*>(a.out)[i];
  static_cast<uint64_t*>(a.out)[i] =
      std::isnan(x) ? 0x7FF8'0000'0000'0000 : std::bit_cast<uint64_t>(x);
}

LIGHTSHIP_DEVICE void MapFloat(const MapArguments& a, uint64_t i) {
  float x = a.mapping == Mapping::kFromKey
                ? std::bit_cast<float>(FlipNegative(static_cast<const int32_t*>(a.in)[i]))
                : LoadFloat(a.in, a.in_type, i);
  if (a.mapping == Mapping::kToKey) {
    static_cast<int32_t*>(a.out)[i] =
        std::isnan(x) ? static_cast<int32_t>(a.value) : FlipNegative(std::bit_cast<int32_t>(x));
    return;
  }
  if (a.mapping == Mapping::kDivide && a.divisor != 1) {
    // Where fp32 holds the divisor, both ways round alike, and fp64 is slow on many GPUs.
    const auto narrow = static_cast<float>(a.divisor);
    x = narrow == a.divisor ? x / narrow : static_cast<float>(x / a.divisor);
  }
  if (a.mapping == Mapping::kAdd) x += LoadFloat(a.out, a.out_type, i);
  const uint32_t bits = std::isnan(x) ? kFloatInfinity | kFloatQuiet : std::bit_cast<uint32_t>(x);
  if (a.out_type == DataType::kFloat32) {
    static_cast<uint32_t*>(a.out)[i] = bits;
  } else {
    x = std::bit_cast<float>(bits);
    static_cast<uint16_t*>(a.out)[i] =
        a.out_type == DataType::kFloat16 ? FloatToHalf(x) : FloatToBFloat(x);
  }
}

LIGHTSHIP_DEVICE void Map(const MapArguments& a, uint64_t thread, uint64_t threads) {
  const DataType type = a.mapping == Mapping::kToKey ? a.in_type : a.out_type;
  for (uint64_t i = thread; i < a.count; i += threads) {
    if (type < DataType::kFloat64) {
      MapFloat(a, i);
    } else if (type == DataType::kFloat64) {
      MapDouble(a, i);
    } else {
      MapInteger(a, i);
    }
  }
}

LIGHTSHIP_DEVICE void Fold(const FoldArguments& a, uint64_t thread, uint64_t threads) {
  if (thread >= a.count) return;
  double total = a.totals[thread];
  for (uint64_t i = thread; i < a.count; i += threads) {
    const double x = std::fabs(a.type == DataType::kFloat64 ? static_cast<const double*>(a.in)[i]
                                                            : LoadFloat(a.in, a.type, i));
    if (a.p == 2) {
      total += x * x;
    } else if (a.p == 1) {
      total += x;
    } else if (std::isinf(a.p)) {
      total = x > total || std::isnan(x) ? x : total;
    } else {
      total += std::pow(x, a.p);
    }
  }
  a.totals[thread] = total;
}

}  // namespace device_code
}  // namespace lightship::collective::cuda
