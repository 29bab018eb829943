#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "lib/collective/kernels/float16.h"
#include "lightship/tensor.h"

#ifdef __CUDACC__
#define LIGHTSHIP_DEVICE __device__ __forceinline__
// Keeps a loop that seldom runs from being unrolled, which would only make the PTX longer.
#define LIGHTSHIP_ROLLED _Pragma("unroll 1")
#else
#define LIGHTSHIP_DEVICE inline
#define LIGHTSHIP_ROLLED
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

// A launch takes up to this many tensors, since one for each would cost the host more than the GPU.
inline constexpr size_t kMaxSpans = 64;
// A thread loads this many floats before it uses any, so that its waits for memory overlap.
inline constexpr size_t kLoadsAtOnce = 4;

struct Span {
  void* out;
  const void* in;
  uint64_t count;
};

// A thread's place in its grid, which has a row of `threads` for each span.
struct Place {
  uint64_t thread;
  uint64_t threads;
  uint64_t span;
};

struct MapArguments {
  std::array<Span, kMaxSpans> spans;
  double divisor;
  int64_t value;
  DataType out_type;
  DataType in_type;
  Mapping mapping;
};

// Thread i adds |x|^p of its elements of all the spans to totals[i], or for an infinite p keeps the
// largest |x|. The grid has one row.
struct FoldArguments {
  std::array<Span, kMaxSpans> spans;
  uint64_t span_count;
  double* totals;
  double p;
  DataType type;
};

namespace device_code {

// What Map does to one span.
struct MapJob {
  void* out;
  const void* in;
  double divisor;
  int64_t value;
  DataType out_type;
  DataType in_type;
  Mapping mapping;
};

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

LIGHTSHIP_DEVICE void MapInteger(const MapJob& a, uint64_t i) {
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

LIGHTSHIP_DEVICE void MapDouble(const MapJob& a, uint64_t i) {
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

// Loads every `stride`-th element from `first` on. Those from `count` on are 0.
LIGHTSHIP_DEVICE std::array<float, kLoadsAtOnce> LoadFloats(const void* in, DataType type,
                                                            uint64_t first, uint64_t stride,
                                                            uint64_t count) {
  std::array<uint32_t, kLoadsAtOnce> bits{};
  for (size_t k = 0; k < kLoadsAtOnce; ++k) {
    const uint64_t i = first + k * stride;
    if (i < count && type >= DataType::kFloat32) bits[k] = static_cast<const uint32_t*>(in)[i];
    if (i < count && type < DataType::kFloat32) bits[k] = static_cast<const uint16_t*>(in)[i];
  }
  std::array<float, kLoadsAtOnce> values{};
  for (size_t k = 0; k < kLoadsAtOnce; ++k) {
    const auto half = static_cast<uint16_t>(bits[k]);
    values[k] = type >= DataType::kFloat32   ? std::bit_cast<float>(bits[k])
                : type == DataType::kFloat16 ? HalfToFloat(half)
                                             : BFloatToFloat(half);
  }
  return values;
}

// `x` is element `i` of the input, or for kFromKey has that key's bits.
LIGHTSHIP_DEVICE void MapFloat(const MapJob& a, uint64_t i, float x) {
  if (a.mapping == Mapping::kFromKey) {
    x = std::bit_cast<float>(FlipNegative(std::bit_cast<int32_t>(x)));
  }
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

LIGHTSHIP_DEVICE void Map(const MapArguments& a, Place place) {
  const auto [out, in, count] = a.spans[place.span];
  if (place.thread >= count) return;
  const MapJob job = {out, in, a.divisor, a.value, a.out_type, a.in_type, a.mapping};
  const DataType type = a.mapping == Mapping::kToKey ? a.in_type : a.out_type;
  const uint64_t stride = place.threads;
  if (type >= DataType::kFloat64) {
    LIGHTSHIP_ROLLED
    for (uint64_t i = place.thread; i < count; i += stride) {
      type == DataType::kFloat64 ? MapDouble(job, i) : MapInteger(job, i);
    }
    return;
  }
  LIGHTSHIP_ROLLED
  for (uint64_t i = place.thread; i < count; i += kLoadsAtOnce * stride) {
    const std::array<float, kLoadsAtOnce> values = LoadFloats(in, a.in_type, i, stride, count);
    for (size_t k = 0; k < kLoadsAtOnce; ++k) {
      if (i + k * stride < count) MapFloat(job, i + k * stride, values[k]);
    }
  }
}

LIGHTSHIP_DEVICE double FoldIn(double total, double value, double p) {
  const double x = std::fabs(value);
  if (p == 2) return total + x * x;
  if (p == 1) return total + x;
  if (std::isinf(p)) return x > total || std::isnan(x) ? x : total;
  return total + std::pow(x, p);
}

LIGHTSHIP_DEVICE void Fold(const FoldArguments& a, Place place) {
  const uint64_t stride = place.threads;
  double total = a.totals[place.thread];
  LIGHTSHIP_ROLLED
  for (uint64_t span = 0; span < a.span_count; ++span) {
    const auto [unused, in, count] = a.spans[span];
    // The usual norm has a loop of its own.
    if (a.p == 2 && a.type != DataType::kFloat64) {
      LIGHTSHIP_ROLLED
      for (uint64_t i = place.thread; i < count; i += kLoadsAtOnce * stride) {
        for (const float x : LoadFloats(in, a.type, i, stride, count)) total = FoldIn(total, x, 2);
      }
      continue;
    }
    LIGHTSHIP_ROLLED
    for (uint64_t i = place.thread; i < count; i += stride) {
      const bool wide = a.type == DataType::kFloat64;
      total =
          FoldIn(total, wide ? static_cast<const double*>(in)[i] : LoadFloat(in, a.type, i), a.p);
    }
  }
  a.totals[place.thread] = total;
}

}  // namespace device_code
}  // namespace lightship::collective::cuda
