#pragma once

#include <memory>

#include "client/python/native/interpreter.h"
#include "lib/collective/gpu_call.h"
#include "lightship/work.h"

namespace lightship::python {

// A collective and the memory that it uses. Its Session keeps it alive until the collective is
// seen to be done.
struct PendingWork {
  // Returns whether the collective has ended, and if so releases its memory.
  bool Done();

  Work work;
  nb::object operands;
  std::shared_ptr<collective::GpuCall> launched = nullptr;  // Set if the caller has launched it.
};

}  // namespace lightship::python
