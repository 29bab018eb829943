#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lib/base/status_macros.h"

namespace lightship::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a Status or StatusOr with this code, whose message contains `text`.
MATCHER_P2(Fails, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status.ToString();
  return status.code() == code && std::string(status.message()).find(text) != std::string::npos;
}

}  // namespace lightship::test

#define EXPECT_OK(expression) EXPECT_EQ(::lightship::test::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::lightship::test::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK_AND_ASSIGN(target, expression) \
  auto LIGHTSHIP_LOCAL(__LINE__) = (expression); \
  ASSERT_OK(LIGHTSHIP_LOCAL(__LINE__));          \
  target = *std::move(LIGHTSHIP_LOCAL(__LINE__))
