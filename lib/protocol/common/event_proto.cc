#include "lib/protocol/common/event_proto.h"

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "lib/base/text.h"

namespace lightship::protocol {

v1::Event::Kind KindOf(Event::Kind kind) {
  using Kind = Event::Kind;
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
    case Kind::kSlow:
      return v1::Event::KIND_SLOW;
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
    case Kind::kCordon:
      return v1::Event::KIND_CORDON;
    case Kind::kCommitted:
    case Kind::kRecalled:
      break;
  }
  return v1::Event::KIND_UNSPECIFIED;
}

void SetBytes(v1::Heal& heal, uint64_t bytes) {
  heal.set_bytes(bytes);
  if (heal.seconds() > 0) heal.set_bytes_per_second(static_cast<double>(bytes) / heal.seconds());
}

v1::Event ToProto(const Event& event, absl::Time time) {
  constexpr size_t kMostTextBytes = 2000;
  v1::Event entry;
  entry.set_key(event.key);
  entry.set_time(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone()));
  entry.set_kind(KindOf(event.kind));
  entry.set_job(event.job.job);
  entry.set_run_id(event.job.run_id);
  entry.set_replica(event.replica);
  entry.set_epoch(event.epoch);
  entry.set_step(event.step);
  entry.set_text(event.kind == Event::Kind::kInherited
                     ? "a new leader has taken the job over"
                     : base::Printable(event.text, kMostTextBytes));
  if (event.kind == Event::Kind::kAborted) {
    const std::string name = v1::Cause::Kind_Name(event.cause);
    entry.set_cause(name.empty() ? "unknown"
                                 : absl::AsciiStrToLower(absl::StripPrefix(name, "KIND_")));
  }
  if (event.kind == Event::Kind::kHealed) {
    v1::Heal& heal = *entry.mutable_heal();
    heal.set_donor(event.donor);
    heal.set_address(event.address);
    heal.set_seconds(InSeconds(event.elapsed));
    SetBytes(heal, event.bytes);
    heal.set_total_bytes(event.total_bytes);
    heal.mutable_donors()->Add(event.donors.begin(), event.donors.end());
    heal.set_rolled(event.rolled);
  }
  return entry;
}

}  // namespace lightship::protocol
