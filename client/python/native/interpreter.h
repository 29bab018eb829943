#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// Crossing between Python and the library. The library's own threads never take the GIL, so neither
// its mutexes nor the interpreter's exit can deadlock with them.
namespace lightship::python {

namespace nb = nanobind;

// These raise what lightship._errors.from_status makes of a failure.
[[noreturn]] void Raise(const char* code, absl::string_view message);
void Check(const absl::Status& status);

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Converts bytes to a str, replacing any that are not valid UTF-8.
nb::str Text(absl::string_view bytes);

// Runs `body` without the GIL. Given `give_up`, the waits in it run Python's signal handlers. If
// one of those raises, `give_up` must end the waits, and this raises the same once `body` has
// returned.
void WithoutGil(const std::function<void()>& body, const std::function<void()>& give_up = {});

// From inside WithoutGil's `body`, runs `callback` with the GIL. An Exception becomes DataLoss. The
// likes of KeyboardInterrupt are treated as if a signal handler had raised them.
absl::Status WithGil(const std::function<void()>& callback);

// Whether this thread is inside WithoutGil's `body`.
bool CanTakeGil();

// Returns a reference that any thread may drop, under any lock. Python's own reference is released
// later, when a WithoutGil next returns.
std::shared_ptr<nb::object> Share(nb::object object);

// Each adds its part of the module.
void BindBuffer(nb::module_& module);
void BindGradients(nb::module_& module);
void BindMailbox(nb::module_& module);
void BindSession(nb::module_& module);
void BindWork(nb::module_& module);

}  // namespace lightship::python
