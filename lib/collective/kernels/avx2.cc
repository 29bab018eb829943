#include "lib/collective/kernels/avx2.h"

#if defined(__x86_64__)

#include <cpuid.h>
#include <immintrin.h>

#include <concepts>
#include <limits>

#include "lib/collective/kernels/dispatch.h"

namespace lightship::collective::avx2 {
namespace {

template <typename T>
constexpr size_t kLanes = Half<T> ? 8 : 32 / sizeof(T);

VECTORISED __m128i Load128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
VECTORISED void Store128(void* to, __m128i bits) {
  _mm_storeu_si128(static_cast<__m128i*>(to), bits);
}

VECTORISED __m256 Load(const float* from) { return _mm256_loadu_ps(from); }
VECTORISED __m256d Load(const double* from) { return _mm256_loadu_pd(from); }
VECTORISED __m256 Load(const Float16* from) { return _mm256_cvtph_ps(Load128(from)); }
VECTORISED __m256 Load(const BFloat16* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(Load128(from)), 16));
}
VECTORISED __m256i Load(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

// Returns `x`, but with the canonical NaN of the portable kernels wherever `a` or `b` has a NaN.
VECTORISED __m256 WithNans(__m256 x, __m256 a, __m256 b) {
  const __m256 nan = _mm256_set1_ps(std::numeric_limits<float>::quiet_NaN());
  return _mm256_blendv_ps(x, nan, _mm256_cmp_ps(a, b, _CMP_UNORD_Q));
}
VECTORISED __m256d WithNans(__m256d x, __m256d a, __m256d b) {
  const __m256d nan = _mm256_set1_pd(std::numeric_limits<double>::quiet_NaN());
  return _mm256_blendv_pd(x, nan, _mm256_cmp_pd(a, b, _CMP_UNORD_Q));
}

VECTORISED void Store(float* to, __m256 x) { _mm256_storeu_ps(to, x); }
VECTORISED void Store(double* to, __m256d x) { _mm256_storeu_pd(to, x); }
VECTORISED void Store(Float16* to, __m256 x) {
  Store128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
// Rounding could turn some NaNs into numbers, but not the one from WithNans.
VECTORISED void Store(BFloat16* to, __m256 x) {
  const __m256i bits = _mm256_castps_si256(x);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF));
  const __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
  Store128(to,
           _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
}
VECTORISED void Store(void* to, __m256i x) { _mm256_storeu_si256(static_cast<__m256i*>(to), x); }

// Given two zeros, the max and min instructions return the second. Asking both ways round and
// merging the signs puts -0 below +0.
template <ReduceOp Op, typename T>
VECTORISED __m256 Combine(__m256 a, __m256 b) {
  if constexpr (Op == ReduceOp::kMax) {
    return WithNans(_mm256_and_ps(_mm256_max_ps(a, b), _mm256_max_ps(b, a)), a, b);
  } else if constexpr (Op == ReduceOp::kMin) {
    return WithNans(_mm256_or_ps(_mm256_min_ps(a, b), _mm256_min_ps(b, a)), a, b);
  } else {
    const __m256 sum = _mm256_add_ps(a, b);
    return WithNans(sum, sum, sum);
  }
}

template <ReduceOp Op, typename T>
VECTORISED __m256d Combine(__m256d a, __m256d b) {
  if constexpr (Op == ReduceOp::kMax) {
    return WithNans(_mm256_and_pd(_mm256_max_pd(a, b), _mm256_max_pd(b, a)), a, b);
  } else if constexpr (Op == ReduceOp::kMin) {
    return WithNans(_mm256_or_pd(_mm256_min_pd(a, b), _mm256_min_pd(b, a)), a, b);
  } else {
    const __m256d sum = _mm256_add_pd(a, b);
    return WithNans(sum, sum, sum);
  }
}

template <ReduceOp Op, typename T>
VECTORISED __m256i Combine(__m256i a, __m256i b) {
  constexpr bool kMax = Op == ReduceOp::kMax;
  constexpr bool kMin = Op == ReduceOp::kMin;
  if constexpr (std::is_same_v<T, int32_t>) {
    return kMax ? _mm256_max_epi32(a, b) : kMin ? _mm256_min_epi32(a, b) : _mm256_add_epi32(a, b);
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return kMax ? _mm256_max_epu8(a, b) : kMin ? _mm256_min_epu8(a, b) : _mm256_add_epi8(a, b);
  } else if constexpr (std::is_same_v<T, BoolByte>) {
    const __m256i truth = kMin ? _mm256_min_epu8(a, b) : _mm256_max_epu8(a, b);
    return _mm256_min_epu8(truth, _mm256_set1_epi8(1));
  } else if constexpr (kMax || kMin) {
    const __m256i take_b = kMax ? _mm256_cmpgt_epi64(b, a) : _mm256_cmpgt_epi64(a, b);
    return _mm256_blendv_epi8(a, b, take_b);
  } else {
    return _mm256_add_epi64(a, b);
  }
}

template <ReduceOp Op, typename T>
VECTORISED size_t ReduceVectors(T* out, const T* a, const T* b, size_t count) {
  size_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) {
    Store(out + i, Combine<Op, T>(Load(a + i), Load(b + i)));
  }
  return i;
}

// Three ways to the same quotient, from the cheapest. Dividing in fp32 rounds as dividing in fp64
// and narrowing does, provided that the divisor is an fp32 too.
struct ByOne {
  VECTORISED __m256 operator()(__m256 x) const { return x; }
};
struct ByFloat {
  VECTORISED __m256 operator()(__m256 x) const { return _mm256_div_ps(x, _mm256_set1_ps(divisor)); }
  float divisor;
};
struct ByDouble {
  VECTORISED __m256d operator()(__m256d x) const {
    return _mm256_div_pd(x, _mm256_set1_pd(divisor));
  }
  VECTORISED __m256 operator()(__m256 x) const {
    const __m256d low = (*this)(_mm256_cvtps_pd(_mm256_castps256_ps128(x)));
    const __m256d high = (*this)(_mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)));
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
  }
  double divisor;
};

template <typename Out, typename In, typename Division>
VECTORISED size_t DivideVectors(Out* out, const In* in, size_t count, Division divide) {
  size_t i = 0;
  for (; i + kLanes<In> <= count; i += kLanes<In>) {
    const auto quotient = divide(Load(in + i));
    Store(out + i, WithNans(quotient, quotient, quotient));
  }
  return i;
}

template <typename Out, typename In>
size_t DivideElements(Out* out, const In* in, size_t count, double divisor) {
  if constexpr (DividesAsFloat<Out, In>) {
    const auto narrow = static_cast<float>(divisor);
    if (divisor == 1) return DivideVectors(out, in, count, ByOne{});
    if (divisor == narrow) return DivideVectors(out, in, count, ByFloat{narrow});
    return DivideVectors(out, in, count, ByDouble{divisor});
  } else if constexpr (std::is_same_v<Out, double> && std::is_same_v<In, double>) {
    return DivideVectors(out, in, count, ByDouble{divisor});
  } else {
    return 0;  // AVX2 cannot divide integers.
  }
}

bool HasF16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

}  // namespace

bool Supported() {
  static const bool supported = __builtin_cpu_supports("avx2") && HasF16c();
  return supported;
}

size_t Reduce(const Tensor& out, const Tensor& a, const Tensor& b, ReduceOp op) {
  if (!Supported()) return 0;
  return WithType(out.type(), [&]<typename T>(T) {
    return WithOp(op, [&]<typename Op>(Op) {
      return ReduceVectors<Op::value>(ElementsOf<T>(out), ElementsOf<T>(a), ElementsOf<T>(b),
                                      out.count());
    });
  });
}

size_t Divide(const Tensor& out, const Tensor& in, double divisor) {
  if (!Supported()) return 0;
  return WithType(out.type(), [&]<typename Out>(Out) {
    return WithType(in.type(), [&]<typename In>(In) {
      return DivideElements(ElementsOf<Out>(out), ElementsOf<In>(in), out.count(), divisor);
    });
  });
}

}  // namespace lightship::collective::avx2

#else

namespace lightship::collective::avx2 {

bool Supported() { return false; }
size_t Reduce(const Tensor&, const Tensor&, const Tensor&, ReduceOp) { return 0; }
size_t Divide(const Tensor&, const Tensor&, double) { return 0; }

}  // namespace lightship::collective::avx2

#endif
