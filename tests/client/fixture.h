#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <utility>

#include "lightship/lightship.h"
#include "tests/support/lighthouses.h"
#include "tests/support/status_matchers.h"
#include "tests/support/team.h"
#include "tests/support/wait.h"

namespace lightship::test {

using absl::StatusCode;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class WithLighthouse : public ::testing::Test {
 protected:
  Options With(Options options = {}) const {
    options.drain_on_sigterm = false;
    return Patient(lighthouse_.address(), std::move(options));
  }

  std::unique_ptr<Manager> Connect(Options options = {}) const {
    return Require(Manager::Connect(With(std::move(options))));
  }

  LocalLighthouse lighthouse_;
};

// These throw unless StartStep and ShouldCommit return true.
inline void Begin(Manager& manager) {
  if (!Require(manager.StartStep())) Require(absl::InternalError("StartStep returned false"));
}

inline void Commit(Manager& manager) {
  if (!Require(manager.ShouldCommit())) Require(absl::AbortedError(manager.last_error()));
}

inline void RunSteps(Manager& manager, int steps) {
  for (int step = 0; step < steps; ++step) {
    Begin(manager);
    Commit(manager);
  }
}

}  // namespace lightship::test
