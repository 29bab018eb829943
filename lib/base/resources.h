#pragma once

#include <exception>
#include <functional>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

// Turns a lack of memory or of threads into errors that say what to do. All of it is thread-safe.
namespace lightship::base {

// ResourceExhausted, which says that there is no memory for `what`, and which limit to raise.
absl::Status NoMemoryFor(absl::string_view what);

// ResourceExhausted for a lack of memory or of threads, and Internal for anything else.
absl::Status StatusOfException(const std::exception& error);

// Returns what `call` returns, which is a Status or a StatusOr, or the status of what it throws.
template <typename Call>
auto CatchAsStatus(Call call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::exception& error) {
    return StatusOfException(error);
  }
}

// Runs the body of a new thread, which tools then show as `name`, a literal of at most 15 bytes. If
// `body` throws, this calls ExitBecause.
void RunThread(const char* name, const std::function<void()>& body);

// Starts a thread that calls RunThread. ResourceExhausted if the system keeps refusing for a tenth
// of a second.
absl::StatusOr<std::thread> StartThread(const char* name, const std::function<void()>& body);

// Logs `why`, and ends the process with code 71 (EX_OSERR). It is for a failure that no caller can
// be told of, and that would leave one waiting. A job recovers from a death faster than from a
// hang.
[[noreturn]] void ExitBecause(const absl::Status& why);

// Checks that the process can start `threads` more threads, and has some memory to spare then.
// Call it before gRPC starts its own, since gRPC crashes or hangs when it cannot.
//
// Under a tight `ulimit -v`, this also has new threads share the heaps that exist, for glibc would
// otherwise set aside 64 MiB of addresses for each.
absl::Status CheckRoomForThreads(int threads);

}  // namespace lightship::base
