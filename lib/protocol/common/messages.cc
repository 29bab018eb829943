#include "lib/protocol/common/messages.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {

uint64_t StepAfter(const v1::Plan& plan, uint64_t rounds) {
  return plan.step() + (plan.heal_only() ? 0 : rounds);
}

Part PartOf(const v1::Plan& plan, uint32_t index) {
  if (index < plan.holders()) return Part::kContributor;
  if (index < HoldersAfter(plan, 0)) return Part::kSpare;
  return index < HoldersAfter(plan, 1) ? Part::kHealer : Part::kRolling;
}

uint32_t HoldersAfter(const v1::Plan& plan, uint64_t rounds) {
  return rounds == 0 ? plan.holders() + plan.spares() : plan.members() - plan.rolling();
}

v1::Cause MakeCause(v1::Cause::Kind kind, const std::string& text) {
  v1::Cause cause;
  cause.set_kind(kind);
  cause.set_text(base::Printable(text, kMaxTextBytes));
  return cause;
}

v1::Dismissal MakeDismissal(v1::Dismissal::Kind kind) {
  v1::Dismissal dismissal;
  dismissal.set_kind(kind);
  return dismissal;
}

v1::Dismissal MakeDismissal(const absl::Status& error) {
  v1::Dismissal dismissal = MakeDismissal(v1::Dismissal::KIND_ERROR);
  dismissal.set_code(static_cast<int>(error.code()));
  dismissal.set_text(base::Printable(error.message(), 3 * kMaxTextBytes));
  return dismissal;
}

v1::Redirect TryAgain(const std::string& reason) {
  v1::Redirect redirect;
  redirect.set_reason(base::Printable(reason, kMaxTextBytes));
  return redirect;
}

absl::Status StatusOf(const v1::Cause& cause) {
  return cause.kind() == v1::Cause::KIND_MISMATCH ? absl::FailedPreconditionError(cause.text())
                                                  : absl::AbortedError(cause.text());
}

bool Benign(const v1::Cause& cause) {
  return cause.kind() == v1::Cause::KIND_MEMBERSHIP || cause.kind() == v1::Cause::KIND_FINISHED;
}

// The lighthouse drops a frozen peer before this runs out, so the link is not blamed.
Duration ConnectTimeout(const v1::Settings& settings) {
  const std::chrono::milliseconds heartbeat_timeout(settings.heartbeat_timeout_ms());
  return std::max<Duration>(2 * heartbeat_timeout, std::chrono::seconds(2));
}

std::string RankName(const std::string& replica, uint32_t rank) {
  return absl::StrCat(replica, "/", rank);
}

}  // namespace lightship::protocol
