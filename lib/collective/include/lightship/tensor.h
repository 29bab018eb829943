#pragma once

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <type_traits>

namespace lightship {

// The type of a tensor's elements. A kBool takes one byte.
enum class DataType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt32,
  kInt64,
  kUInt8,
  kBool,
};

// Bytes per element, or 0 for a value that is not a DataType.
size_t SizeOf(DataType type);

// "fp16", "bf16", "fp32", "fp64", "int32", "int64", "uint8" or "bool", and otherwise "unknown".
const char* NameOf(DataType type);

// An IEEE half-precision number. Conversion rounds to the nearest, ties to even.
struct Float16 {
  static Float16 FromFloat(float value);
  float ToFloat() const;
  uint16_t bits = 0;
};

// A bfloat16 number. Conversion rounds to the nearest, ties to even.
struct BFloat16 {
  static BFloat16 FromFloat(float value);
  float ToFloat() const;
  uint16_t bits = 0;
};

// DataTypeOf<T>::value is the DataType of the C++ type T, where it has one.
template <typename T>
struct DataTypeOf {};
// clang-format off
template <> struct DataTypeOf<Float16> : std::integral_constant<DataType, DataType::kFloat16> {};
template <> struct DataTypeOf<BFloat16> : std::integral_constant<DataType, DataType::kBFloat16> {};
template <> struct DataTypeOf<float> : std::integral_constant<DataType, DataType::kFloat32> {};
template <> struct DataTypeOf<double> : std::integral_constant<DataType, DataType::kFloat64> {};
template <> struct DataTypeOf<int32_t> : std::integral_constant<DataType, DataType::kInt32> {};
template <> struct DataTypeOf<int64_t> : std::integral_constant<DataType, DataType::kInt64> {};
template <> struct DataTypeOf<uint8_t> : std::integral_constant<DataType, DataType::kUInt8> {};
template <> struct DataTypeOf<bool> : std::integral_constant<DataType, DataType::kBool> {};
// clang-format on

// A C++ type that a Tensor can view. A const type is not one, since a Tensor is writable.
template <typename T>
concept Element = requires { DataTypeOf<T>::value; };

// Where a tensor's memory is. A GPU's index is the one that cudaSetDevice takes.
struct Device {
  enum class Kind : uint8_t { kCpu, kCuda };
  Kind kind = Kind::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

// A view of contiguous, writable elements. It owns nothing and is cheap to copy. Whatever takes a
// Tensor checks it, and says how long the memory must live.
class Tensor {
 public:
  // An empty fp32 tensor.
  Tensor() = default;

  // For GPU memory, `stream` is the cudaStream_t that produces the contents, by default the default
  // stream. Whatever takes the tensor comes after the work queued there, and has finished with the
  // GPU by the time it reports a result, so any stream may then use that.
  Tensor(void* data, size_t count, DataType type, Device device = {}, void* stream = nullptr)
      : data_(data), count_(count), type_(type), device_(device), stream_(stream) {}

  // Views `count` elements in host memory.
  template <Element T>
  Tensor(T* data, size_t count) : Tensor(data, count, DataTypeOf<T>::value) {}

  // Views a std::vector, std::array, std::span, Eigen matrix or the like on the host. A view with
  // strides, such as a block of a matrix, is not contiguous: copy it first.
  template <typename Container>
    requires Element<std::remove_pointer_t<decltype(std::declval<Container&>().data())>> &&
             (std::is_lvalue_reference_v<Container> || std::ranges::borrowed_range<Container>)
  explicit Tensor(Container&& container)
      : Tensor(container.data(), static_cast<size_t>(container.size())) {}

  void* data() const { return data_; }
  size_t count() const { return count_; }
  size_t bytes() const { return count_ * SizeOf(type_); }
  DataType type() const { return type_; }
  Device device() const { return device_; }
  void* stream() const { return stream_; }

  // The `count` elements from `offset` on, which must lie inside this tensor.
  Tensor Slice(size_t offset, size_t count) const {
    return {static_cast<char*>(data_) + offset * SizeOf(type_), count, type_, device_, stream_};
  }

 private:
  void* data_ = nullptr;
  size_t count_ = 0;
  DataType type_ = DataType::kFloat32;
  Device device_;
  void* stream_ = nullptr;
};

}  // namespace lightship
