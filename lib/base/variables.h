#pragma once

namespace lightship::base {

// Logs a warning for each LIGHTSHIP_ variable in the environment that means nothing to Lightship,
// with the nearest name that does. A process warns once for each name. Thread-safe.
void WarnOfUnknownVariables();

}  // namespace lightship::base
