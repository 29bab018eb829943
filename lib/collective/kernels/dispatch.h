#pragma once

#include <type_traits>

#include "lib/base/invariant.h"
#include "lightship/process_group.h"
#include "lightship/tensor.h"

// Turns run-time types and operations into template arguments.
namespace lightship::collective {

// Stands for bool, whose bytes may hold values that a C++ bool may not. Any but 0 is true.
enum class BoolByte : uint8_t {};

template <typename T>
concept Half = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// Calls `visit` with a value of the element type.
template <typename Visitor>
auto WithType(DataType type, Visitor visit) {
  // clang-format off
  switch (type) {
    case DataType::kFloat16: return visit(Float16{});
    case DataType::kBFloat16: return visit(BFloat16{});
    case DataType::kFloat32: return visit(float{});
    case DataType::kFloat64: return visit(double{});
    case DataType::kInt32: return visit(int32_t{});
    case DataType::kInt64: return visit(int64_t{});
    case DataType::kUInt8: return visit(uint8_t{});
    case DataType::kBool: return visit(BoolByte{});
  }
  // clang-format on
  base::InvariantFailed("the type was validated", __FILE__, __LINE__);
}

// Calls `visit` with the operation as a std::integral_constant. An average is a sum.
template <typename Visitor>
auto WithOp(ReduceOp op, Visitor visit) {
  if (op == ReduceOp::kMax) return visit(std::integral_constant<ReduceOp, ReduceOp::kMax>());
  if (op == ReduceOp::kMin) return visit(std::integral_constant<ReduceOp, ReduceOp::kMin>());
  return visit(std::integral_constant<ReduceOp, ReduceOp::kSum>());
}

// Whether Divide goes from In to Out by way of fp32.
template <typename Out, typename In>
concept DividesAsFloat = (std::is_same_v<Out, float> && (Half<In> || std::is_same_v<In, float>)) ||
                         (Half<Out> && (std::is_same_v<In, Out> || std::is_same_v<In, float>));

template <typename T>
T* ElementsOf(const Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

}  // namespace lightship::collective
