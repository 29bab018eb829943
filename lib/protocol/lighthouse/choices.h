#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "lib/protocol/common/effects.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// Chooses among the values that ranks propose after one commit, such as the totals of an evaluation
// that each has had to finish alone. For each topic the first wins, so nobody who has a value waits
// for anybody else. The choices are not stored, and are forgotten when a later step's come.
class Choices {
 public:
  // The answer, for this rank and for any that were waiting for a value. It is to nobody if this
  // rank is to wait too. `lineage` is the job's.
  Send OnProposal(SessionId session, const v1::Report& report, uint64_t lineage);

 private:
  struct Topic {
    std::optional<std::string> value;
    std::set<SessionId> waiting;
  };

  uint64_t lineage_ = 0;
  uint64_t step_ = 0;
  std::map<uint64_t, Topic> topics_;
};

}  // namespace lightship::protocol
