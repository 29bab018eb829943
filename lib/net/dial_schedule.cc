#include "lib/net/dial_schedule.h"

#include <algorithm>
#include <utility>

namespace lightship::net {
namespace {

// A new leader gives ranks only heartbeat_timeout to find it, so all of these are short.
constexpr Duration kLongestWaitForTurn = std::chrono::milliseconds(400);
constexpr Duration kFirstWaitAfterFailure = std::chrono::milliseconds(5);
constexpr Duration kLongestWaitAfterFailure = std::chrono::milliseconds(200);
// The gap between tries grows with an address's silence, to this fraction of it and this length.
constexpr int kGapsInSilence = 10;
constexpr Duration kGapAfterLongSilence = std::chrono::milliseconds(500);
// Each silent try holds a socket for some seconds, so many addresses are each tried less often.
constexpr Duration kGapPerAddress = std::chrono::milliseconds(20);

}  // namespace

void DialSchedule::Begin(const std::vector<std::string>& addresses, Time start,
                         Duration retry_gap) {
  retry_gap_ = retry_gap;
  std::vector<Entry> known = std::exchange(entries_, {});
  Time turn = start;
  for (const std::string& address : addresses) {
    if (Find(entries_, address) != nullptr) continue;
    const Entry* before = Find(known, address);
    Entry& entry = entries_.emplace_back(before != nullptr ? *before : Entry{.address = address});
    entry.turn = turn;
    // One that is known to be failing or silent gets no head start.
    entry.holds_up_the_rest =
        entry.back_off == Duration() && start - entry.silent_since.value_or(start) < kHeadStart;
    if (entry.holds_up_the_rest) {
      turn += std::min<Duration>(kHeadStart, kLongestWaitForTurn / std::ssize(addresses));
    }
  }
}

void DialSchedule::Add(const std::string& address, Time now) {
  if (Find(entries_, address) == nullptr) entries_.push_back({.address = address, .turn = now});
}

std::vector<std::string> DialSchedule::Eligible(Time now) const {
  std::vector<std::string> addresses;
  for (const Entry& entry : entries_) {
    if (entry.turn <= now) addresses.push_back(entry.address);
  }
  return addresses;
}

std::optional<std::string> DialSchedule::TakeDue(Time now) {
  for (Entry& entry : entries_) {
    if (now < std::max(entry.turn, entry.next_try)) continue;
    if (!entry.silent_since) entry.silent_since = now;
    const Duration grown =
        std::min((now - *entry.silent_since) / kGapsInSilence, kGapAfterLongSilence);
    entry.next_try = now + std::max({retry_gap_, grown, kGapPerAddress * std::ssize(entries_)});
    return entry.address;
  }
  return std::nullopt;
}

Time DialSchedule::next_due() const {
  Time due = kNever;
  for (const Entry& entry : entries_) due = std::min(due, std::max(entry.turn, entry.next_try));
  return due;
}

void DialSchedule::OnAnswer(const std::string& address) {
  if (Entry* entry = Find(entries_, address)) *entry = {.address = address, .turn = entry->turn};
}

void DialSchedule::OnFailure(const std::string& address, Time now) {
  Entry* failed = Find(entries_, address);
  if (failed == nullptr) return;
  failed->silent_since.reset();
  failed->back_off =
      std::clamp(2 * failed->back_off, kFirstWaitAfterFailure, kLongestWaitAfterFailure);
  failed->next_try = now + failed->back_off;
  if (now < failed->turn || !std::exchange(failed->holds_up_the_rest, false)) return;
  // Those that are still waiting move up, so that the first of them has its turn now.
  Time first_waiting = kNever;
  for (const Entry& entry : entries_) {
    if (entry.turn > now) first_waiting = std::min(first_waiting, entry.turn);
  }
  for (Entry& entry : entries_) {
    if (entry.turn > now) entry.turn -= first_waiting - now;
  }
}

DialSchedule::Entry* DialSchedule::Find(std::vector<Entry>& entries, const std::string& address) {
  const auto found = std::ranges::find(entries, address, &Entry::address);
  return found == entries.end() ? nullptr : &*found;
}

}  // namespace lightship::net
