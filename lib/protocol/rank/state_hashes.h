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

  // More hashes than a report takes are sent as a sketch. The first release knows of none, so
  // without `may_sketch` the last entry stands for all that do not fit.
  StateHashes(std::vector<v1::StateHash> hashes, Method method, bool may_sketch);

  const Method& method() const { return method_; }

  // One hash for all of the state. It does not depend on `may_sketch`.
  uint64_t combined() const { return combined_; }
  void CopyTo(google::protobuf::RepeatedPtrField<v1::StateHash>& field) const;

 private:
  std::vector<v1::StateHash> hashes_;
  Method method_;
  bool may_sketch_;
  uint64_t combined_ = 0;
  // This is made when first needed, since an audit that passes never sends it.
  mutable google::protobuf::RepeatedPtrField<v1::StateHash> reported_;
};

}  // namespace lightship::protocol
