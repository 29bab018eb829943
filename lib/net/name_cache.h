#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/address.h"

namespace lightship::net {

// Looks names up in the background and remembers the last answer for each, so that a resolver that
// is slow or down keeps nobody from a server that it has named before. Thread-safe.
class NameCache {
 public:
  // As a `max_age`: any answer will do.
  static constexpr Duration kAnyAge = std::chrono::years(100);

  NameCache();

  // Begins a lookup of each name whose last one ended `max_age` ago or more. One that has never
  // resolved is tried again sooner. Blocks for up to `patience` while those that it began are
  // running. A lookup may outlive this object.
  void Refresh(const std::vector<Address>& addresses, Duration max_age, Duration patience = {});

  // The numeric addresses that `address` last resolved to, or itself if it is no name. If it never
  // has resolved, the error of the last lookup, or an empty list while the first is running.
  absl::StatusOr<std::vector<Address>> Find(const Address& address) const;

 private:
  struct Shared;
  const std::shared_ptr<Shared> shared_;
};

}  // namespace lightship::net
