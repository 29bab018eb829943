#include "server/monitor/event_history.h"

#include "lib/base/text.h"
#include "server/monitor/words.h"

namespace lightship::monitor {

v1::Event::Kind KindOf(protocol::Event::Kind kind) {
  using Kind = protocol::Event::Kind;
  switch (kind) {
    case Kind::kArrived:
      return v1::Event::KIND_JOIN;
    case Kind::kLost:
      return v1::Event::KIND_LOST;
    case Kind::kAborted:
      return v1::Event::KIND_ABORT;
    case Kind::kHealed:
      return v1::Event::KIND_HEAL;
    case Kind::kDrained:
      return v1::Event::KIND_DRAIN;
    case Kind::kRolledBack:
      return v1::Event::KIND_ROLLBACK;
    case Kind::kInherited:
      return v1::Event::KIND_FAILOVER;
    case Kind::kFormed:
      return v1::Event::KIND_QUORUM;
    case Kind::kWaiting:
      return v1::Event::KIND_WAIT;
    case Kind::kHeldBack:
      return v1::Event::KIND_HOLD_BACK;
    case Kind::kDiverged:
      return v1::Event::KIND_DIVERGENCE;
    case Kind::kRefused:
      return v1::Event::KIND_REFUSAL;
    case Kind::kFinished:
      return v1::Event::KIND_FINISH;
    case Kind::kFailed:
      return v1::Event::KIND_FAILURE;
    case Kind::kStoreFailed:
      return v1::Event::KIND_STORE_DOWN;
    case Kind::kStoreRecovered:
      return v1::Event::KIND_STORE_UP;
    case Kind::kLeading:
    case Kind::kStandingBy:
      return v1::Event::KIND_ELECTION;
    case Kind::kCommitted:
      break;
  }
  return v1::Event::KIND_UNSPECIFIED;
}

v1::Event& EventHistory::Add(const protocol::Event& event, absl::Time time) {
  constexpr size_t kMostTextBytes = 2000;
  if (events_.size() == kMostEvents) events_.pop_front();
  v1::Event& entry = events_.emplace_back();
  entry.set_id(++last_id_);
  entry.set_time(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone()));
  entry.set_kind(KindOf(event.kind));
  entry.set_job(event.job.job);
  entry.set_run_id(event.job.run_id);
  entry.set_replica(event.replica);
  entry.set_epoch(event.epoch);
  entry.set_step(event.step);
  entry.set_text(base::Printable(event.text, kMostTextBytes));
  if (event.kind == protocol::Event::Kind::kAborted) entry.set_cause(Word(event.cause));
  if (event.kind == protocol::Event::Kind::kHealed) {
    entry.mutable_heal()->set_donor(event.donor);
    entry.mutable_heal()->set_address(event.address);
    entry.mutable_heal()->set_seconds(InSeconds(event.elapsed));
  }
  return entry;
}

v1::Event* EventHistory::Find(uint64_t id) {
  if (events_.empty() || id < events_.front().id()) return nullptr;
  return &events_[id - events_.front().id()];
}

}  // namespace lightship::monitor
