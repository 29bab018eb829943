#pragma once

#include <chrono>
#include <cstdint>

#include "lib/base/clock.h"

namespace lightship::sim {

// SplitMix64's finaliser, over two words.
constexpr uint64_t Mix(uint64_t a, uint64_t b) {
  uint64_t x = a * 0x9e3779b97f4a7c15 + b + 0x632be59bd9b4e019;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// The standard distributions differ between libraries, and a seed must replay everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : seed_(Mix(seed, 0)) {}

  uint64_t Next() { return Mix(++draws_, seed_); }

  int Below(size_t bound) { return static_cast<int>(Next() % bound); }
  int Between(int low, int high) { return low + Below(static_cast<size_t>(high - low) + 1); }
  bool Percent(int chance) { return chance > 0 && Below(100) < chance; }

  Duration Between(Duration low, Duration high) {
    return low + Duration(Next() % static_cast<uint64_t>((high - low).count() + 1));
  }

  template <typename Items>
  auto& Pick(Items& items) {
    return items[Below(items.size())];
  }

 private:
  uint64_t seed_;
  uint64_t draws_ = 0;
};

}  // namespace lightship::sim
