#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "tests/collective/values.h"

// Inputs that differ on every rank, and what reducing them must give.
namespace lightship::test {

// Inputs repeat with a prime period, so that a segment in the wrong place shows.
inline constexpr size_t kPeriod = 61;

// Small whole numbers, whose sums every type holds exactly.
inline double InputAt(DataType type, int rank, size_t i) {
  const auto mixed =
      static_cast<int>((i % kPeriod + 3) * (rank * 7 + 5) * 2'654'435'761U >> 9 & 15);
  if (type == DataType::kBool) return mixed < 5 ? 0 : 1;
  return type == DataType::kUInt8 ? mixed : mixed - 8;
}

// One period of `value(i)` from `first` on, repeated.
template <typename Function>
Values Periodic(DataType type, size_t first, size_t count, Function value) {
  Values values(type, count);
  for (size_t i = 0; i < std::min(count, kPeriod); ++i) values.Set(i, value(first + i));
  std::vector<uint8_t>& bytes = values.bytes();
  for (size_t done = kPeriod * SizeOf(type); done < bytes.size(); done *= 2) {
    std::memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
  }
  return values;
}

inline Values InputOf(DataType type, int rank, size_t count) {
  return Periodic(type, 0, count, [&](size_t i) { return InputAt(type, rank, i); });
}

inline Values Reduced(int contributors, DataType type, ReduceOp op, size_t first, size_t count,
                      std::optional<double> divisor = {}) {
  return Periodic(type, first, count, [&](size_t i) {
    std::vector<double> terms(contributors);
    for (size_t rank = 0; rank < terms.size(); ++rank) {
      terms[rank] = InputAt(type, static_cast<int>(rank), i);
    }
    if (op == ReduceOp::kMax) return std::ranges::max(terms);
    if (op == ReduceOp::kMin) return std::ranges::min(terms);
    const double sum = std::accumulate(terms.begin(), terms.end(), 0.0);
    return op == ReduceOp::kSum ? sum : sum / divisor.value_or(contributors);
  });
}

}  // namespace lightship::test
