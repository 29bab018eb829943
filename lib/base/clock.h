#pragma once

#include <chrono>

namespace lightship {

// Deadlines are monotonic, so that setting the wall clock drops nobody.
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Time kNever = Time::max();

inline double InSeconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace lightship
