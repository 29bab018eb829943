#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "tests/support/heal_modes.h"
#include "tests/support/job.h"
#include "tests/support/lighthouses.h"
#include "tests/support/team.h"
#include "tests/support/wait.h"

namespace lightship::test {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using Kind = Event::Kind;
using LighthouseKind = LocalLighthouse::Kind;
using Role = LocalLighthouse::Role;

// A test that runs once in each heal mode, against a lighthouse of its own.
class InBothHealModes : public ::testing::TestWithParam<HealMode> {
 protected:
  Options With(Options options) const {
    options.heal = GetParam();
    return Patient(lighthouse_.address(), std::move(options));
  }

  LocalLighthouse lighthouse_;
};

// Starts the replicas, and waits until all of them contribute.
inline Event StartAll(Job& job, const Names& replicas) {
  job.Start(replicas);
  return job.AwaitCommit(replicas);
}

}  // namespace lightship::test
