#include "lib/collective/kernels/portable.h"

#include <algorithm>
#include <cmath>
#include <concepts>
#include <limits>

#include "lib/collective/kernels/dispatch.h"
#include "lib/collective/kernels/float16.h"

namespace lightship::collective::portable {
namespace {

// An element as the number that arithmetic is done on.
template <typename T>
auto Load(T element) {
  if constexpr (std::is_same_v<T, Float16>) {
    return HalfToFloat(element.bits);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return BFloatToFloat(element.bits);
  } else if constexpr (std::is_same_v<T, BoolByte>) {
    return element != BoolByte{};
  } else {
    return element;
  }
}

// Which NaN an instruction yields depends on the processor and on the order of its operands, so
// all are stored as the same one.
template <typename T, typename Number>
T Store(Number number) {
  if constexpr (std::floating_point<Number>) {
    if (std::isnan(number)) number = std::numeric_limits<Number>::quiet_NaN();
  }
  if constexpr (std::is_same_v<T, Float16>) {
    return {FloatToHalf(number)};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {FloatToBFloat(number)};
  } else {
    return static_cast<T>(number);
  }
}

template <ReduceOp Op, std::floating_point T>
T Combine(T a, T b) {
  if (Op == ReduceOp::kSum || std::isunordered(a, b)) return a + b;
  // -0 counts as less than +0, so that the order of the operands never matters.
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (Op == ReduceOp::kMin) ? a : b;
}

template <ReduceOp Op, std::integral T>
T Combine(T a, T b) {
  if constexpr (Op == ReduceOp::kMin) {
    return std::min(a, b);
  } else if constexpr (Op == ReduceOp::kMax || std::is_same_v<T, bool>) {
    return std::max(a, b);
  } else {
    return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  }
}

template <ReduceOp Op, typename T>
void ReduceElements(T* out, const T* a, const T* b, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = Store<T>(Combine<Op>(Load(a[i]), Load(b[i])));
}

template <typename Number>
Number Identity(ReduceOp op) {
  using Limits = std::numeric_limits<Number>;
  if (op == ReduceOp::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  if (op != ReduceOp::kMax) return 0;
  if constexpr (Limits::has_infinity) return -Limits::infinity();
  return Limits::lowest();
}

// Rounds towards zero and saturates. Exact if the divisor is whole.
template <typename Out>
Out IntegerQuotient(int64_t dividend, double divisor) {
  using Limits = std::numeric_limits<Out>;
  if (divisor >= 1 && divisor < 0x1p63 && divisor == std::floor(divisor)) {
    const int64_t quotient = divisor == 1 ? dividend : dividend / static_cast<int64_t>(divisor);
    return static_cast<Out>(std::clamp<int64_t>(quotient, Limits::lowest(), Limits::max()));
  }
  const double quotient = static_cast<double>(dividend) / divisor;
  if (quotient >= static_cast<double>(Limits::max())) return Limits::max();
  if (quotient <= static_cast<double>(Limits::lowest())) return Limits::lowest();
  return std::isnan(quotient) ? 0 : static_cast<Out>(quotient);
}

template <typename Out, typename In>
void DivideElements(Out* out, const In* in, size_t count, double divisor) {
  if constexpr (DividesAsFloat<Out, In>) {
    std::transform(in, in + count, out,
                   [=](In x) { return Store<Out>(static_cast<float>(Load(x) / divisor)); });
  } else if constexpr (std::is_same_v<Out, double> && std::is_same_v<In, double>) {
    std::transform(in, in + count, out, [=](In x) { return Store<Out>(x / divisor); });
  } else if constexpr (std::integral<Out> && std::integral<In>) {
    std::transform(in, in + count, out, [=](In x) { return IntegerQuotient<Out>(x, divisor); });
  } else {
    base::InvariantFailed("Divide takes this pair of types", __FILE__, __LINE__);
  }
}

}  // namespace

void Reduce(const Tensor& out, const Tensor& a, const Tensor& b, ReduceOp op) {
  WithType(out.type(), [&]<typename T>(T) {
    WithOp(op, [&]<typename Op>(Op) {
      ReduceElements<Op::value>(ElementsOf<T>(out), ElementsOf<T>(a), ElementsOf<T>(b),
                                out.count());
    });
  });
}

void FillIdentity(const Tensor& tensor, ReduceOp op) {
  WithType(tensor.type(), [&]<typename T>(T element) {
    const auto identity = Identity<decltype(Load(element))>(op);
    std::fill_n(ElementsOf<T>(tensor), tensor.count(), Store<T>(identity));
  });
}

void Divide(const Tensor& out, const Tensor& in, double divisor) {
  WithType(out.type(), [&]<typename Out>(Out) {
    WithType(in.type(), [&]<typename In>(In) {
      DivideElements(ElementsOf<Out>(out), ElementsOf<In>(in), out.count(), divisor);
    });
  });
}

}  // namespace lightship::collective::portable
