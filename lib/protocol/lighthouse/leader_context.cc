#include "lib/protocol/lighthouse/leader_context.h"

namespace lightship::protocol {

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
