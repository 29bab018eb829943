#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

// File system calls, with errors that name the path and a remedy. Only the owner can read the files
// and directories that they make. NotFound always means that a part of the path is missing.
namespace lightship::server {

// "cannot <verb> <path>: <what errno says>; <remedy>".
absl::Status FileError(int error, absl::string_view verb, const std::string& path);

// Makes an absolute path and its missing parents, durably. It may exist already.
absl::Status MakeDirectories(const std::string& path);

absl::Status SyncDirectory(const std::string& path);

// The names in a directory, in no order. A missing directory has none.
absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path);

// Makes a new file, and returns when its bytes are on the disk.
absl::Status WriteNewFile(const std::string& path, absl::string_view contents);

// Up to the first `limit` bytes, or nothing if the file is missing. DataLoss if it is no plain
// file.
absl::StatusOr<std::optional<std::string>> ReadFile(const std::string& path, size_t limit);

// A certificate, key or token. PermissionDenied if it cannot be read.
absl::StatusOr<std::string> ReadCredential(const std::string& path);

}  // namespace lightship::server
