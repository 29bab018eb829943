#pragma once

namespace lightship::base {
[[noreturn]] void InvariantFailed(const char* condition, const char* file, int line);
}  // namespace lightship::base

// Stops the process on a bug of ours, in release builds too. No input may be able to trip one.
#define INVARIANT(condition) \
  ((condition) ? void() : ::lightship::base::InvariantFailed(#condition, __FILE__, __LINE__))
