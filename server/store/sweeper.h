#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/store/store.h"

namespace lightship::server {

// The keys of the jobs that this lighthouse has loaded, or nothing unless it leads.
using KeysInUse = std::function<std::optional<std::set<std::string>>()>;

// A job that has not finished may be resumed, so however short `keep` is, its record stays this
// long.
inline constexpr Duration kLeastKeepOfAbandoned = std::chrono::days(7);

// Removes the records of jobs that finished more than `keep` before `now`, and of others that no
// lighthouse has written for as long. It removes none that is in use or cannot be read, and dates
// those that have no date. Blocks. Stops at the store's first failure, or on finding that it does
// not lead.
absl::Status Sweep(Store& store, absl::Time now, Duration keep, const KeysInUse& in_use);

// Calls Sweep periodically on a thread of its own.
class Sweeper {
 public:
  // `in_use` is called on that thread, and never once the destructor has returned.
  Sweeper(std::shared_ptr<Store> store, Duration keep, KeysInUse in_use);

  // Waits a moment for a sweep in progress, then leaves it behind.
  ~Sweeper();

 private:
  struct Shared;

  const std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace lightship::server
