#pragma once

#include <cstdint>
#include <vector>

#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// The hashes of a rank's replicated state, in a form that fits in a report.
class StateHashes {
 public:
  explicit StateHashes(std::vector<v1::StateHash> hashes);

  // One hash for all of the state.
  uint64_t combined() const;
  void CopyTo(google::protobuf::RepeatedPtrField<v1::StateHash>& field) const {
    field.Add(hashes_.begin(), hashes_.end());
  }

 private:
  std::vector<v1::StateHash> hashes_;
};

}  // namespace lightship::protocol
