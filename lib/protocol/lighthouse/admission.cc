#include "lib/protocol/lighthouse/admission.h"

#include <algorithm>

#include "lib/base/invariant.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/record.h"

namespace lightship::protocol {
namespace {

constexpr int kStrikesToHoldBack = 3;
constexpr Duration kShortestHold = std::chrono::seconds(1);
constexpr Duration kLongestHold = std::chrono::minutes(1);
// After this long in good standing, a replica's next hold is the shortest again.
constexpr Duration kForgiveHolds = std::chrono::minutes(5);
constexpr Duration kRetryPauseUnit = std::chrono::milliseconds(10);
constexpr Duration kLongestRetryPause = std::chrono::seconds(2);

Duration Doubling(Duration first, int doublings, Duration most) {
  return std::min(first * (1 << std::min(doublings, 16)), most);
}

void ClearStrikes(const Membership& members) {
  for (Replica* member : members.replicas()) {
    if (member != nullptr) member->reputation.strikes = 0;
  }
}

}  // namespace

std::optional<Admission::Hold> Admission::OnEnd(const Membership& members, EpochEnd& end) {
  if (Benign(end.cause)) return std::nullopt;
  for (const uint32_t index : end.diverged) {
    if (Replica* replica = members.replicas()[index]) replica->suspect_state = true;
  }
  std::optional<Hold> hold;
  Replica* culprit = Blame(members, end.blamed);
  if (culprit != nullptr && record_.plan().members() > record_.settings().min_replicas()) {
    hold = HoldBack(members, *culprit);
    end.dropped.push_back(*culprit->member);
  }

  const v1::Cause::Kind cause = end.cause.kind();
  if (cause == v1::Cause::KIND_LOST || cause == v1::Cause::KIND_STRAGGLER) {
    ForgiveAborts(members);
  } else if (++aborts_in_a_row_ >= record_.settings().max_retries()) {
    end.fatal = true;
  }
  // Retries take milliseconds, and would all be used up by one short fault in the network.
  if (cause == v1::Cause::KIND_LINK && aborts_in_a_row_ > 1) {
    retry_at_ = leader_.now +
                Doubling(kRetryPauseUnit, static_cast<int>(aborts_in_a_row_), kLongestRetryPause);
  }
  return hold;
}

// Gives each a strike, and returns the one to hold back, if any. When both ends of a link have had
// enough strikes, that is the one that joined later.
Replica* Admission::Blame(const Membership& members, const std::vector<uint32_t>& blamed) {
  Replica* culprit = nullptr;
  for (const uint32_t index : blamed) {
    Replica* replica = members.replicas()[index];
    // An epoch that has lost a member ends for that reason, and blames nobody.
    INVARIANT(replica != nullptr);
    const bool last_holder = record_.plan().holders() == 1 && index == 0;
    if (++replica->reputation.strikes >= kStrikesToHoldBack && !last_holder &&
        (culprit == nullptr || index > culprit->member)) {
      culprit = replica;
    }
  }
  return culprit;
}

Admission::Hold Admission::HoldBack(const Membership& members, Replica& replica) {
  Replica::Reputation& reputation = replica.reputation;
  if (leader_.now > reputation.held_until + kForgiveHolds) reputation.holds = 0;
  const Duration length = Doubling(kShortestHold, reputation.holds++, kLongestHold);
  reputation.held_until = leader_.now + length;
  ClearStrikes(members);
  return {&replica, length};
}

void Admission::ForgiveAborts(const Membership& members) {
  aborts_in_a_row_ = 0;
  retry_at_ = Time::min();
  ClearStrikes(members);
}

void Admission::OnRegularAuditPassed(const Membership& members) {
  for (Replica* member : members.replicas()) {
    if (member != nullptr) member->suspect_state = false;
  }
}

void Admission::GrantDrains(const Membership& members, v1::PastEpoch& ending) {
  std::vector<Replica*> leavers;
  Replica* leaving_holder = nullptr;
  bool holder_stays = false;
  bool successor = HasNewcomer();
  for (Replica* member : members.replicas()) {
    if (member != nullptr && member->drain) leavers.push_back(member);
    if (!members.survives(member)) continue;
    const bool holds = *member->member < record_.plan().holders() || ending.commits() > 0;
    if (holds && member->drain && leaving_holder == nullptr) leaving_holder = member;
    if (!member->drain) (holds ? holder_stays : successor) = true;
  }
  // The last to hold the state stays until it has passed it on, if anyone is there to take it.
  const v1::Cause::Kind cause = ending.ending().cause().kind();
  const bool able = cause != v1::Cause::KIND_VETO && cause != v1::Cause::KIND_MISMATCH;
  if (!holder_stays && successor && able && MostMembers(record_.settings()) > 1) {
    std::erase(leavers, leaving_holder);
  }
  for (Replica* leaver : leavers) {
    Dismiss(*leaver);
    ending.mutable_ending()->add_drained(leaver->name);
  }
}

bool Admission::GrantDrainOutsideEpoch(Replica& replica) {
  if (!replica.drain || replica.dismissal || !(replica.ready || roster_.any_gone(replica))) {
    return false;
  }
  Dismiss(replica);
  return true;
}

void Admission::Dismiss(Replica& drained) {
  drained.dismissal = MakeDismissal(v1::Dismissal::KIND_DRAINED);
}

bool Admission::MembersWantChange(const Membership& members) const {
  return record_.plan().holders() < record_.plan().members() ||
         std::ranges::any_of(
             members.replicas(),
             [](const Replica* member) { return member != nullptr && member->drain; });
}

bool Admission::HasRoom() const {
  return record_.plan().members() < MostMembers(record_.settings());
}

bool Admission::HasNewcomer() const {
  return std::ranges::any_of(roster_.replicas(), [&](const auto& entry) {
    const Replica& replica = entry.second;
    return replica.ready && !replica.drain && leader_.now >= replica.reputation.held_until &&
           roster_.eligible(replica);
  });
}

}  // namespace lightship::protocol
