#pragma once

#include <cstdint>
#include <vector>

#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// The hashes of a rank's replicated state, in a form that fits in a report.
class StateHashes {
 public:
  // How the hashes were taken. v1::Vote gives the meanings.
  struct Method {
    bool sample = false;
    bool beside_compute = false;
  };

  StateHashes(std::vector<v1::StateHash> hashes, Method method);

  const Method& method() const { return method_; }

  // One hash for all of the state.
  uint64_t combined() const;
  void CopyTo(google::protobuf::RepeatedPtrField<v1::StateHash>& field) const {
    field.Add(hashes_.begin(), hashes_.end());
  }

 private:
  std::vector<v1::StateHash> hashes_;
  Method method_;
};

}  // namespace lightship::protocol
