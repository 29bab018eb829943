#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/base/clock.h"
#include "lightship/v1/record.pb.h"

namespace lightship::protocol {

// What operators have asked of the leader: which nodes are cordoned, and which processes are to
// drain. It is part of the leader record, which is rewritten four times per lease, so it is small.
class Orders {
 public:
  static constexpr size_t kMostCordons = 1024;
  static constexpr size_t kMostCordonBytes = 32 << 10;
  static constexpr size_t kMostDrains = 1024;
  // Nobody can tell that a process which is out of sight has gone, so a drain is kept for this
  // long.
  static constexpr Duration kDrainLife = std::chrono::hours(24);

  Orders() = default;
  Orders(const v1::Orders& stored, Time now);
  v1::Orders ToProto() const;

  // These three say whether they have changed anything.

  // ResourceExhausted if there is no room for another cordon.
  absl::StatusOr<bool> SetCordon(absl::string_view node, bool cordoned);
  // The oldest drain gives way if there are too many.
  bool AddDrain(uint64_t incarnation, Time now);
  bool ForgetOldDrains(Time now);

  bool cordoned(absl::string_view node) const;
  // In lower case.
  const std::set<std::string>& cordons() const { return cordons_; }
  bool drains(uint64_t incarnation) const;

 private:
  struct Drain {
    uint64_t incarnation = 0;
    Time since;
  };

  std::set<std::string> cordons_;
  size_t cordon_bytes_ = 0;
  std::deque<Drain> drains_;  // Oldest first.
};

}  // namespace lightship::protocol
