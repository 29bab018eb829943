#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// The helpers in this folder throw when they cannot do what was asked. That fails the test, and
// unwinding then ends its processes and shows their output.
namespace lightship::test {

// Long enough for a loaded machine, and shorter than a test's own time limit.
inline constexpr std::chrono::seconds kPatience{45};

// Polls until `condition` holds. Throws, naming `what`, after `patience`.
void Await(const std::string& what, const std::function<bool()>& condition,
           std::chrono::seconds patience = kPatience);

// Throws unless `status` is OK.
void Require(const absl::Status& status);

template <typename T>
T Require(absl::StatusOr<T> result) {
  Require(result.status());
  return *std::move(result);
}

// Throws with errno's text if `result` of the system call `call` is negative.
int RequireCall(const char* call, int result);

// For destructors: whether the running test has failed or is about to.
bool Failing();

}  // namespace lightship::test
