#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <string>

#include "client/python/native/interpreter.h"
#include "lightship/tensor.h"

namespace lightship::python {

// Takes NumPy's and PyTorch's names, such as "float32".
DataType TypeNamed(const std::string& name);

// Contiguous, aligned memory for a Tensor: an array's own where it can be, and otherwise a copy.
// Used and destroyed with the GIL.
class Buffer {
 public:
  // With `any_type`, elements that have no DataType count as bytes. An array on a GPU is never
  // copied, and is produced on `stream`.
  Buffer(nb::handle array, bool writable, bool any_type, uintptr_t stream);
  Buffer(Tensor tensor, std::shared_ptr<void> owner);

  const Tensor& tensor() const { return tensor_; }
  bool staged() const { return array_.is_valid() && owner_ != nullptr; }

  // If this buffer is a copy of a writable array, copies its contents back to the array.
  void WriteBack() const;

 private:
  nb::ndarray<nb::ro> array_;
  bool writable_ = true;
  std::shared_ptr<void> owner_;
  Tensor tensor_;
};

}  // namespace lightship::python
