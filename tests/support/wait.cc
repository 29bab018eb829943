#include "tests/support/wait.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cerrno>
#include <exception>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "lib/base/clock.h"

namespace lightship::test {

void Await(const std::string& what, const std::function<bool()>& condition,
           std::chrono::seconds patience) {
  constexpr Duration kLongestNap = std::chrono::milliseconds(10);
  const Time deadline = Clock::now() + patience;
  Duration nap = std::chrono::microseconds(200);
  while (!condition()) {
    if (Clock::now() > deadline) throw std::runtime_error("gave up waiting for " + what);
    std::this_thread::sleep_for(nap);
    nap = std::min(nap + nap / 4, kLongestNap);
  }
}

void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

int RequireCall(const char* call, int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

bool Failing() { return std::uncaught_exceptions() > 0 || ::testing::Test::HasFailure(); }

}  // namespace lightship::test
