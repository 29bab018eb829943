#pragma once

#include "client/python/native/interpreter.h"
#include "lightship/work.h"

namespace lightship::python {

// A collective and the memory that it uses. Its Session has a reference until it is seen to be
// done.
struct Flight {
  // Lets go of the memory if it is.
  bool Done();

  Work work;
  nb::object operands;
};

}  // namespace lightship::python
