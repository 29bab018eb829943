#include "lib/protocol/lighthouse/leader_context.h"

#include <utility>

namespace lightship::protocol {
namespace {

bool SameCancel(const v1::LighthouseMessage& one, const v1::LighthouseMessage& other) {
  const v1::Cancel& a = one.cancel();
  const v1::Cancel& b = other.cancel();
  return one.has_cancel() && other.has_cancel() && a.epoch() == b.epoch() &&
         a.replica_group() == b.replica_group() && a.cause().kind() == b.cause().kind() &&
         a.cause().text() == b.cause().text();
}

}  // namespace

void LeaderContext::Post(Send send) {
  if (send.to.empty()) return;
  if (!effects.sends.empty() && SameCancel(effects.sends.back().message, send.message)) {
    std::vector<SessionId>& to = effects.sends.back().to;
    to.insert(to.end(), send.to.begin(), send.to.end());
  } else {
    effects.sends.push_back(std::move(send));
  }
}

void LeaderContext::Hangup(SessionId session) {
  if (session != SessionId::kNone) effects.hangups.push_back(session);
}

void LeaderContext::Dismiss(SessionId session, const v1::Dismissal& dismissal) {
  if (session == SessionId::kNone) return;
  *effects.sends.emplace_back(Send{{session}}).message.mutable_dismissal() = dismissal;
  Hangup(session);
}

void LeaderContext::Redirect(SessionId session, v1::Redirect redirect) {
  if (session == SessionId::kNone) return;
  *effects.sends.emplace_back(Send{{session}}).message.mutable_redirect() = std::move(redirect);
  Hangup(session);
}

}  // namespace lightship::protocol
