#pragma once

#include "client/python/native/interpreter.h"
#include "lightship/options.h"

namespace lightship::python {

// Converts the dictionary that lightship._options.check returns.
Options OptionsFrom(const nb::dict& given);

}  // namespace lightship::python
