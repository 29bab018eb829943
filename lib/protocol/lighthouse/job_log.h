#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lib/protocol/common/peers.h"
#include "lib/protocol/lighthouse/leader_context.h"
#include "lib/protocol/lighthouse/recent_events.h"
#include "lib/protocol/lighthouse/stored_key.h"
#include "lightship/v1/record.pb.h"

namespace lightship::protocol {

// A job's record, with the proof that the store has every start and ending in it, if only as a
// prepared change. Only JobLog can make one, and every message that announces a start or an ending
// is built from one. That is how rule 3 is kept. It is valid until the record next changes.
class StoredRecord {
 public:
  const v1::JobRecord& operator*() const { return *record_; }
  const v1::JobRecord* operator->() const { return record_; }
  // Those of one member of the latest epoch.
  const PackedAddresses& addresses(uint32_t member) const { return addresses_[member]; }

 private:
  friend class JobLog;
  StoredRecord(const v1::JobRecord& record, std::span<const PackedAddresses> addresses)
      : record_(&record), addresses_(addresses) {}

  const v1::JobRecord* record_;
  std::span<const PackedAddresses> addresses_;
};

// An epoch that is about to start.
struct NewEpoch {
  v1::Plan plan;
  std::vector<v1::Member> members;
  // What the record must remember of the epoch before. Unset if every member has acted on it.
  std::optional<v1::PastEpoch> previous;
};

// The only writer of one job's record. It reads the record, claims it for this term, and then
// stores one change at a time: call the Record methods, then Store, and wait for kStored.
class JobLog {
 public:
  enum class Outcome : uint8_t {
    kNothing,
    kClaimed,    // The record is loaded, and no earlier leader can write it any more.
    kStored,     // The change has been stored, and may be announced.
    kFailed,     // See status(). The request will be tried again.
    kOutranked,  // A later leader has claimed the record. See later_term().
  };

  // Starts to read the record. `leader` must outlive this.
  JobLog(JobId id, LeaderContext& leader);

  // Reads the record again, unless a request is under way.
  void Read() { key_.Read(); }

  // The record is claimed only while a rank waits for it. `wanted_with` is that rank's settings,
  // which a new record takes, or null if none waits.
  Outcome OnReply(const StoreReply& reply, const v1::Settings* wanted_with);

  // Repeats a request that has failed, when that is due.
  void Tick() { key_.Tick(leader_.now); }

  // How many of the epoch's members, counted from the first, a record in this store has room for.
  // This and CanPrepare leave `next` as it was.
  size_t MembersThatFit(NewEpoch& next) const;

  // Whether the record has room for `next` beside the epoch that is running.
  bool CanPrepare(NewEpoch& next);

  void RecordStart(NewEpoch next);
  void RecordEnding(v1::PastEpoch ending);
  // The running epoch is to end cleanly once it has `commits`, and `next` may follow it.
  void RecordPrepared(uint64_t commits, NewEpoch next);
  // Ends the running epoch, and starts the one that an earlier leader has prepared.
  void RecordPreparedStart(std::optional<v1::PastEpoch> previous);
  // These two close the run, between epochs. Its ranks are then dismissed.
  void RecordFinish(uint64_t step);
  void RecordFailure(const absl::Status& why);

  // These two also give the event its key, and put it into the record's next write.
  void Emit(Event event);
  // Holds the event back until the change is stored, since it too is an announcement.
  void EmitOnceStored(Event event);
  // Hands those events out, after kStored.
  std::vector<Event> TakeEvents();

  // Emits the events that the record had when it was claimed. Call it on kClaimed.
  void RecallEvents();
  // The monitor has found out more about an event, such as its cost.
  void Revise(const v1::Event& event);

  // True if the store has the change already, because this leader prepared just that. No kStored
  // follows then.
  [[nodiscard]] bool Store();

  // Writes the record unchanged, to find out at no risk whether an ending could be stored.
  void Probe();
  // A Probe is due, since events have long waited for a write, or so that the job does not look
  // abandoned.
  bool stale() const { return leader_.now >= stale_at_; }

  // The new settings are stored along with the next change.
  void ChangeSettings(const v1::Settings& settings);

  const JobId& id() const { return id_; }
  // The record as this leader has decided it. The reference is valid for the life of the log. What
  // stored_form.h keeps out of the store is in it only for the epochs that this leader has planned.
  const v1::JobRecord& record() const { return record_; }
  // The record as it may be announced, or nothing while a change waits for the store.
  std::optional<StoredRecord> stored() const;

  bool storing() const { return storing_; }
  // A write has not succeeded yet. Unlike storing(), this counts probes.
  bool writing() const { return key_.writing(); }
  // The driver owes this log the reply to a request.
  bool awaits_reply() const { return key_.unanswered(); }
  // A request has failed, and no write has succeeded since.
  bool failing() const { return failing_; }
  const absl::Status& status() const { return key_.status(); }
  // The record was last written in an earlier term.
  bool inherited() const { return inherited_; }
  uint64_t later_term() const { return later_term_; }
  // Whether the store says that the job has finished. This needs a read, but no claim.
  bool finished() const { return claimed_ ? record_.finished() && !storing_ : found_finished_; }

 private:
  Outcome OnFound(const Versioned& found, const v1::Settings* wanted_with);
  Outcome OnWritten();
  void Claim(v1::JobRecord record, const v1::Settings& settings);
  void ReplaceEpoch(NewEpoch next, std::string secret);
  void PackAllAddresses();
  std::string NewSecret() const;
  void CloseRun(uint64_t births_below, v1::Dismissal dismissal);
  void Remember(Event& event);
  v1::JobRecord ForStore();
  void Write();

  JobId id_;
  LeaderContext& leader_;
  StoredKey key_;
  v1::JobRecord record_;
  std::vector<PackedAddresses> addresses_;  // Of its members.
  std::vector<Event> events_;
  RecentEvents recent_;  // They are added to what is stored, and are not in `record_`.
  Time stale_at_ = kNever;
  // What this leader has prepared, for as long as the stored record has it.
  std::optional<v1::PreparedChange> prepared_;
  bool as_prepared_ = false;  // The change that waits for Store is part of that.
  bool claimed_ = false;
  bool storing_ = false;
  bool failing_ = false;
  bool inherited_ = false;
  uint64_t later_term_ = 0;
  bool found_finished_ = false;
};

}  // namespace lightship::protocol
