#pragma once

#include <initializer_list>
#include <string>
#include <utility>

#include "client/python/native/interpreter.h"
#include "lightship/process_group.h"

namespace lightship::python {

// Returns the value named `word`, which the Python side has already put in lower case. Raises if
// there is none.
template <typename T>
T ParseEnum(const std::string& word, std::initializer_list<std::pair<const char*, T>> choices) {
  for (const auto& [name, value] : choices) {
    if (word == name) return value;
  }
  Raise("INVALID_ARGUMENT", "\"" + word + "\" is not known here");
}

inline ReduceOp OpNamed(const std::string& word) {
  return ParseEnum<ReduceOp>(word, {{"sum", ReduceOp::kSum},
                                    {"avg", ReduceOp::kAverage},
                                    {"max", ReduceOp::kMax},
                                    {"min", ReduceOp::kMin}});
}

}  // namespace lightship::python
