#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "lightship/process_group.h"
#include "lightship/tensor.h"

namespace lightship::test {

inline constexpr std::array kAllTypes = {
    DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32, DataType::kFloat64,
    DataType::kInt32,   DataType::kInt64,    DataType::kUInt8,   DataType::kBool};
inline constexpr std::array kAllOps = {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kMax,
                                       ReduceOp::kMin};

// A tensor of any type that owns its memory. Two are equal if their bits are.
class Values {
 public:
  Values(DataType type, size_t count) : type_(type), bytes_(count * SizeOf(type)) {}

  // Repeats `pattern`.
  Values(DataType type, size_t count, const std::vector<double>& pattern) : Values(type, count) {
    for (size_t i = 0; i < count; ++i) Set(i, pattern[i % pattern.size()]);
  }

  Tensor tensor() { return {bytes_.data(), bytes_.size() / SizeOf(type_), type_}; }
  std::vector<uint8_t>& bytes() { return bytes_; }

  void Set(size_t i, double value) {
    const auto narrow = static_cast<float>(value);
    const auto whole = [value] { return static_cast<int64_t>(value); };
    if (type_ == DataType::kFloat16) At<Float16>(i) = Float16::FromFloat(narrow);
    if (type_ == DataType::kBFloat16) At<BFloat16>(i) = BFloat16::FromFloat(narrow);
    if (type_ == DataType::kFloat32) At<float>(i) = narrow;
    if (type_ == DataType::kFloat64) At<double>(i) = value;
    if (type_ == DataType::kInt32) At<int32_t>(i) = static_cast<int32_t>(whole());
    if (type_ == DataType::kInt64) At<int64_t>(i) = whole();
    if (type_ == DataType::kUInt8) At<uint8_t>(i) = static_cast<uint8_t>(whole());
    if (type_ == DataType::kBool) At<uint8_t>(i) = value != 0 ? 1 : 0;
  }

  friend bool operator==(const Values&, const Values&) = default;

 private:
  template <typename T>
  T& At(size_t i) {
    return reinterpret_cast<T*>(bytes_.data())[i];
  }

  DataType type_;
  std::vector<uint8_t> bytes_;
};

}  // namespace lightship::test
