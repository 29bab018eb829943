#include "lib/protocol/lighthouse/retries.h"

#include "absl/strings/str_cat.h"
#include "lib/protocol/lighthouse/record.h"
#include "lib/protocol/lighthouse/reputation.h"

namespace lightship::protocol {
namespace {

constexpr Duration kRetryPauseUnit = std::chrono::milliseconds(10);
constexpr Duration kLongestRetryPause = std::chrono::seconds(2);
// A step that takes longer than retry_timeout still gets this many tries.
constexpr uint32_t kFewestTries = 3;

}  // namespace

void Retries::OnAbort(v1::Cause::Kind cause, Time now) {
  if (aborts_++ == 0) first_abort_ = now;
  // Waiting does not make two programs alike.
  if (cause == v1::Cause::KIND_MISMATCH) return;
  deadlocks_ = 0;
  if (aborts_ > 1) {
    retry_at_ = now + Doubling(kRetryPauseUnit, static_cast<int>(aborts_), kLongestRetryPause);
  }
}

bool Retries::used_up() const {
  const v1::Settings& settings = record_->settings();
  return !settings.max_retries_unset() && aborts_ >= settings.max_retries();
}

bool Retries::timed_out(Time now) const {
  return aborts_ >= kFewestTries && lasted(now) >= RetryTimeout(*record_);
}

absl::Status TooManyAborts(const v1::Settings& settings, uint64_t step, const v1::Cause& last) {
  return absl::AbortedError(absl::StrCat("step ", step, " was aborted ", settings.max_retries(),
                                         " times in a row (max_retries), lastly: ", last.text()));
}

}  // namespace lightship::protocol
