#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "lightship/v1/record.pb.h"

namespace lightship::protocol {

// A job's aborts in a row: how long to pause before the next try, and when there have been enough.
class Retries {
 public:
  // `record` must outlive this.
  explicit Retries(const v1::JobRecord& record) : record_(&record) {}

  void OnAbort(v1::Cause::Kind cause, Time now);
  // The latest abort was for a mismatch in which no side prevailed.
  void OnDeadlock() { ++deadlocks_; }
  // The next try is without the replica that was at fault, so it need not wait.
  void SkipPause() { retry_at_ = Time::min(); }
  // Starts afresh, after progress or after a death that explains the aborts.
  void Reset() { *this = Retries(*record_); }

  uint32_t aborts() const { return aborts_; }
  // No quorum forms before this time.
  Time retry_at() const { return retry_at_; }
  // The time since the first of the aborts, or zero if there has been none.
  Duration lasted(Time now) const { return aborts_ == 0 ? Duration() : now - first_abort_; }

  // There have been max_retries aborts, and the user has asked for them to be counted.
  bool used_up() const;
  // There have been max_retries deadlocks, which time will not mend.
  bool deadlocked() const { return deadlocks_ >= record_->settings().max_retries(); }
  bool timed_out(Time now) const;

 private:
  const v1::JobRecord* record_;
  uint32_t aborts_ = 0;
  uint32_t deadlocks_ = 0;
  Time first_abort_;
  Time retry_at_ = Time::min();
};

// The job's error after max_retries aborts of `step`.
absl::Status TooManyAborts(const v1::Settings& settings, uint64_t step, const v1::Cause& last);

}  // namespace lightship::protocol
