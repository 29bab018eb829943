#include "client/python/native/buffer.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <new>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/collective/memory.h"

namespace lightship::python {
namespace {

using Array = nb::ndarray<nb::ro>;
using Code = nb::dlpack::dtype_code;

struct Type {
  DataType type;
  const char* name;
  Code code;

  nb::dlpack::dtype dtype() const {
    return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * SizeOf(type)), 1};
  }
};

constexpr std::array<Type, 8> kTypes = {{{DataType::kFloat16, "float16", Code::Float},
                                         {DataType::kBFloat16, "bfloat16", Code::Bfloat},
                                         {DataType::kFloat32, "float32", Code::Float},
                                         {DataType::kFloat64, "float64", Code::Float},
                                         {DataType::kInt32, "int32", Code::Int},
                                         {DataType::kInt64, "int64", Code::Int},
                                         {DataType::kUInt8, "uint8", Code::UInt},
                                         {DataType::kBool, "bool", Code::Bool}}};

const Type& About(DataType type) { return *std::ranges::find(kTypes, type, &Type::type); }

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  Raise("INVALID_ARGUMENT", absl::StrCat(parts...));
}

[[noreturn]] void RefuseType(const nb::dlpack::dtype& dtype) {
  const auto code = static_cast<Code>(dtype.code);
  const char* family = code == Code::Int       ? "int"
                       : code == Code::UInt    ? "uint"
                       : code == Code::Complex ? "complex"
                                               : "float";
  Refuse("the array's type is ", family, static_cast<int>(dtype.bits),
         "; use float16, bfloat16, float32, float64, int32, int64, uint8 or bool");
}

// Views an object as an array. Conversion is off, because results would go to a temporary copy.
Array Import(nb::handle object, bool writable) {
  if (nb::ndarray<> array; writable && nb::try_cast(object, array, /*convert=*/false)) {
    if (array.is_valid()) return Array(array);
  }
  Array array;
  if (!nb::try_cast(object, array, /*convert=*/false) || !array.is_valid()) {
    Refuse("this ", nb::inst_name(object).c_str(),
           " is not an array of numbers in native byte order; pass one that offers DLPack or the "
           "buffer protocol");
  }
  if (writable) Refuse("the array is read-only, and would be written; pass a writable copy");
  return array;
}

struct Axis {
  int64_t length;
  int64_t stride;  // In bytes.
};

// Returns the array's axes from the outermost in, with contiguous ones merged. An array of one
// element has none.
std::vector<Axis> AxesOf(const Array& array) {
  std::vector<Axis> axes;
  for (size_t i = 0; i < array.ndim(); ++i) {
    const Axis axis = {static_cast<int64_t>(array.shape(i)),
                       array.stride(i) * static_cast<int64_t>(array.itemsize())};
    if (axis.length == 1) continue;
    if (!axes.empty() && axes.back().stride == axis.length * axis.stride) {
      axes.back() = {axes.back().length * axis.length, axis.stride};
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

// Whether two elements may share memory. It can say true wrongly, but never for a slice or a
// transpose of a dense array.
bool MayOverlapItself(std::vector<Axis> axes, int64_t element_bytes) {
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  int64_t extent = element_bytes;
  for (const Axis& axis : axes) {
    if (std::abs(axis.stride) < extent) return true;
    extent += (axis.length - 1) * std::abs(axis.stride);
  }
  return false;
}

// Calls `visit` with the address of each element, in row-major order.
template <typename Visit>
void Walk(char* at, const Axis* axis, const Axis* end, Visit& visit) {
  if (axis == end) return visit(at);
  const auto [length, stride] = *axis;
  if (axis + 1 == end) {
    for (int64_t i = 0; i < length; ++i) visit(at + i * stride);
  } else {
    for (int64_t i = 0; i < length; ++i) Walk(at + i * stride, axis + 1, end, visit);
  }
}

enum class Direction : uint8_t { kFromArray, kToArray };

// kBytes is the size of an element, which lets the compiler turn each memcpy into a move. With 0,
// the size is read from the array.
template <size_t kBytes>
void CopyElements(const Array& array, char* dense, Direction direction) {
  const std::vector<Axis> axes = AxesOf(array);
  auto copy = [dense, direction, any = array.itemsize()](char* element) mutable {
    const size_t bytes = kBytes == 0 ? any : kBytes;
    const bool in = direction == Direction::kFromArray;
    std::memcpy(in ? dense : element, in ? element : dense, bytes);
    dense += bytes;
  };
  char* first = static_cast<char*>(const_cast<void*>(array.data()));
  Walk(first, axes.data(), axes.data() + axes.size(), copy);
}

void Copy(const Array& array, void* dense, Direction direction) {
  const size_t bytes = array.itemsize();
  const auto copy = bytes == 2   ? CopyElements<2>
                    : bytes == 4 ? CopyElements<4>
                    : bytes == 8 ? CopyElements<8>
                                 : CopyElements<0>;
  copy(array, static_cast<char*>(dense), direction);
}

// The memory is left uninitialised, so that its pages cost nothing until they are written.
std::shared_ptr<void> Allocate(size_t count, DataType type) {
  size_t bytes = 0;
  const bool overflow = __builtin_mul_overflow(count, SizeOf(type), &bytes);
  void* memory = overflow ? nullptr : std::malloc(std::max<size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return {memory, std::free};
}

Buffer Empty(size_t count, const std::string& type_name) {
  const DataType type = TypeNamed(type_name);
  const std::shared_ptr<void> memory = Allocate(count, type);
  return {Tensor(memory.get(), count, type), memory};
}

void CopyFrom(const Buffer& to, const Buffer& from) {
  if (to.tensor().bytes() != from.tensor().bytes()) Refuse("the buffers differ in length");
  absl::Status copied;
  WithoutGil([&] { copied = collective::CopyBytes(to.tensor(), from.tensor()); });
  Check(copied);
}

nb::ndarray<nb::array_api> Export(nb::pointer_and_handle<Buffer> self) {
  const Tensor& tensor = self.p->tensor();
  const int kind = collective::OnGpu(tensor) ? nb::device::cuda::value : nb::device::cpu::value;
  return {tensor.data(), {tensor.count()},     self.h, {}, About(tensor.type()).dtype(),
          kind,          tensor.device().index};
}

}  // namespace

DataType TypeNamed(const std::string& name) {
  const auto* found = std::ranges::find(kTypes, name, &Type::name);
  if (found == kTypes.end()) Refuse("there is no type \"", name, "\"");
  return found->type;
}

Buffer::Buffer(nb::handle array, bool writable, bool any_type, uintptr_t stream)
    : array_(Import(array, writable)), writable_(writable) {
  const bool on_gpu = array_.device_type() == nb::device::cuda::value;
  if (!on_gpu && array_.device_type() != nb::device::cpu::value) {
    Refuse("the array is on a device that no backend takes; copy it to the host or a CUDA GPU");
  }
  const Device device = on_gpu ? Device{Device::Kind::kCuda, array_.device_id()} : Device();
  const auto* found = std::ranges::find(kTypes, array_.dtype(), &Type::dtype);
  const bool whole_bytes = array_.dtype().lanes == 1 && array_.dtype().bits % 8 == 0;
  if (found == kTypes.end() && !(any_type && whole_bytes)) RefuseType(array_.dtype());
  const DataType type = found == kTypes.end() ? DataType::kUInt8 : found->type;
  const size_t count = array_.size() * array_.itemsize() / SizeOf(type);
  tensor_ = Tensor(count == 0 ? nullptr : const_cast<void*>(array_.data()), count, type, device,
                   reinterpret_cast<void*>(stream));
  if (count == 0) return;
  if (tensor_.data() == nullptr) {
    Refuse("the array has no memory of its own; pass the plain array that it wraps");
  }

  const std::vector<Axis> axes = AxesOf(array_);
  const auto element_bytes = static_cast<int64_t>(array_.itemsize());
  const bool dense = axes.empty() || (axes.size() == 1 && axes[0].stride == element_bytes);
  if (dense && reinterpret_cast<uintptr_t>(tensor_.data()) % SizeOf(type) == 0) return;
  if (on_gpu) Refuse("the array is on a GPU and is not contiguous; pass a contiguous copy");
  if (writable && MayOverlapItself(axes, element_bytes)) {
    Refuse("elements of the array share memory, as after a broadcast or expand(); pass a copy");
  }
  owner_ = Allocate(count, type);
  tensor_ = Tensor(owner_.get(), count, type);
  Copy(array_, owner_.get(), Direction::kFromArray);
}

Buffer::Buffer(Tensor tensor, std::shared_ptr<void> owner)
    : owner_(std::move(owner)), tensor_(tensor) {}

void Buffer::WriteBack() const {
  if (staged() && writable_) Copy(array_, owner_.get(), Direction::kToArray);
}

void BindBuffer(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<nb::handle, bool, bool, uintptr_t>(), nb::arg("array").none(),
           nb::arg("writable"), nb::arg("any_dtype"), nb::arg("stream") = 0)
      .def_static("empty", Empty)
      .def_prop_ro("count", [](const Buffer& self) { return self.tensor().count(); })
      .def_prop_ro("dtype", [](const Buffer& self) { return About(self.tensor().type()).name; })
      .def_prop_ro("on_gpu", [](const Buffer& self) { return collective::OnGpu(self.tensor()); })
      .def_prop_ro("staged", &Buffer::staged)
      .def("write_back", &Buffer::WriteBack)
      .def("copy_from", CopyFrom)
      .def("export", Export);
}

}  // namespace lightship::python
