#pragma once

#include <optional>
#include <utility>

#include "lib/base/clock.h"
#include "lib/protocol/rank/state_hashes.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// A rank's part in an audit between two steps. It lasts until the rank's state changes, so that
// the hash is still there for a peer that asks later.
class RankAudit {
 public:
  RankAudit(StateHashes hashes, Time now) : hashes_(std::move(hashes)), asked_(now) {}

  // Takes an answer about the rank's own step. True if the rank has something new to report.
  bool OnAnswer(const v1::AuditAnswer& answer) {
    if (answer_) return false;
    if (answer.wants_hashes()) return !std::exchange(sends_hashes_, true);
    answer_ = answer;
    return true;
  }

  // Stops waiting if that has lasted `longest`, and says whether it did so now. The answer is then
  // one that doubts nobody.
  bool GiveUpAfter(Duration longest, Time now) {
    return now - asked_ >= longest && OnAnswer(v1::AuditAnswer());
  }

  void Describe(v1::AuditRequest& request) const {
    request.set_hash(hashes_.combined());
    request.set_waiting(!answer_);
    if (sends_hashes_ && !answer_) hashes_.CopyTo(*request.mutable_hashes());
  }

  const std::optional<v1::AuditAnswer>& answer() const { return answer_; }
  bool doubted() const { return answer_ && answer_->doubted(); }
  bool found_difference() const { return answer_ && !answer_->finding().empty(); }

 private:
  StateHashes hashes_;
  Time asked_;
  bool sends_hashes_ = false;
  std::optional<v1::AuditAnswer> answer_;
};

}  // namespace lightship::protocol
