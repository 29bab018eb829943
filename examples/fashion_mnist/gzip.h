#pragma once

#include <string>

#include "absl/status/statusor.h"

// The unpacked contents of a gzip file. NotFound if it is missing, DataLoss if it is damaged.
absl::StatusOr<std::string> ReadGzip(const std::string& path);

// Replaces the file in one step, so that a crash leaves either the old one or the new one.
absl::Status WriteGzip(const std::string& path, const std::string& contents);
