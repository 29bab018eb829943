#pragma once

#include <exception>
#include <type_traits>

#include "absl/status/status.h"
#include "client/src/step_loop.h"
#include "lib/base/resources.h"
#include "lightship/work.h"

namespace lightship::client {

// What a call of the public API returns in place of its result: the error if the type can hold
// one, and otherwise an empty value.
template <typename Result>
Result FailedWith(const absl::Status& error) {
  if constexpr (std::is_constructible_v<Result, absl::Status>) {
    return Result(error);
  } else {
    return Result();
  }
}

// Runs the body of a call of the public API. An exception, which means that memory has run out,
// leaves that call half done. So it becomes the rank's final error.
template <typename Body>
auto Shielded(StepLoop& loop, Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::exception& exception) {
    const absl::Status error = base::StatusOfException(exception);
    loop.Fail(error);
    return FailedWith<decltype(body())>(error);
  }
}

}  // namespace lightship::client
