#pragma once

#include <initializer_list>
#include <string>
#include <utility>

#include "client/python/native/interpreter.h"
#include "lightship/process_group.h"

namespace lightship::python {

// The value that goes with `word`, which the Python side has already put in lower case.
template <typename T>
T Choose(const std::string& word, std::initializer_list<std::pair<const char*, T>> choices) {
  for (const auto& [name, value] : choices) {
    if (word == name) return value;
  }
  Raise("INVALID_ARGUMENT", "\"" + word + "\" is not known here");
}

inline ReduceOp OpNamed(const std::string& word) {
  return Choose<ReduceOp>(word, {{"sum", ReduceOp::kSum},
                                 {"avg", ReduceOp::kAverage},
                                 {"max", ReduceOp::kMax},
                                 {"min", ReduceOp::kMin}});
}

}  // namespace lightship::python
