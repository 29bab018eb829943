#pragma once

#include <optional>
#include <string>

namespace lightship::monitor {

// Which jobs a reader may see.
struct Scope {
  bool covers(const std::string& job) const { return !only_job || *only_job == job; }

  std::optional<std::string> only_job;
};

}  // namespace lightship::monitor
