#pragma once

#include <gtest/gtest.h>

#include <string>

#include "lightship/options.h"

namespace lightship::test {

inline std::string HealModeName(const ::testing::TestParamInfo<HealMode>& mode) {
  return mode.param == HealMode::kBlocking ? "Blocking" : "Overlapped";
}

#define INSTANTIATE_IN_BOTH_HEAL_MODES(Suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values(HealMode::kBlocking, HealMode::kOverlapped), \
                           HealModeName)

}  // namespace lightship::test
