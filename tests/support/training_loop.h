#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "lightship/manager.h"
#include "tests/support/event.h"

namespace lightship::test {

inline constexpr int kExitFailed = 1;
inline constexpr int kExitDrained = 75;

// The test trainer. It trains the Model, sharded over the ranks of its replica, and tells `report`
// of all that it does. Returns an exit code.
//
// From the descriptor `commands` it reads a Script, and later on more cues, "resume" and "finish".
// It checks for commands at every Point, so one takes effect from the moment it has been written.
int Train(const std::function<absl::StatusOr<std::shared_ptr<Manager>>()>& connect, int commands,
          const std::function<void(const Event&)>& report);

}  // namespace lightship::test
