#pragma once

#include <cstdint>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/effects.h"

namespace lightship::sim {

// A hash of all that the state machines put out in one run, in order. A change that is meant to
// keep their behaviour must keep the fingerprint of every seed.
class Fingerprint {
 public:
  template <typename... Parts>
  void Add(const Parts&... parts) {
    (AddText(absl::AlphaNum(parts).Piece()), ...);
  }

  void AddEvent(const protocol::Event& event);
  void AddStatus(const protocol::JobStatus& status);

  uint64_t value() const { return value_; }

 private:
  void AddText(absl::string_view text);

  uint64_t value_ = 0;
};

}  // namespace lightship::sim
