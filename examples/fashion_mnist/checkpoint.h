#pragma once

#include <lightship/manager.h>

#include <string>

#include "absl/status/status.h"
#include "model.h"

// A checkpoint is for when every replica is lost at once. While one lives, the others heal from it.
// Both functions do nothing if the path is empty.

// Call while the model is that of a committed step. It never replaces a later step's checkpoint.
absl::Status SaveCheckpoint(const std::string& path, const Model& model,
                            const lightship::Manager& manager);

// Call before the first step. A missing file is no error; a damaged one is, and is left as it is.
absl::Status LoadCheckpoint(const std::string& path, Model& model, lightship::Manager& manager);
