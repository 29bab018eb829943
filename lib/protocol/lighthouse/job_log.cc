#include "lib/protocol/lighthouse/job_log.h"

#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/record.h"

namespace lightship::protocol {
namespace {

constexpr int kSecretWords = 4;
// Room in a record for all that does not grow with the job: names, settings, causes and a closure.
constexpr size_t kFixedRecordBytes = 4 << 10;
// Room for a member's framing and for each of its batch indices, which get longer as they grow.
constexpr size_t kSpareBytesPerMember = 32;
constexpr size_t kSpareBytesPerBatch = 2;

// What an epoch's ending may add for a member, which it can list twice.
size_t BytesInEnding(const v1::Member& member) { return 2 * (member.replica().size() + 2); }

}  // namespace

JobLog::JobLog(JobId id, LeaderContext& leader)
    : id_(std::move(id)), leader_(leader), key_(JobKey(id_), leader.effects) {
  key_.Read();
}

JobLog::Outcome JobLog::OnReply(const StoreReply& reply, const v1::Settings* wanted_with) {
  switch (key_.OnReply(reply, leader_.now)) {
    case StoredKey::Outcome::kFound:
      return OnFound(*reply, wanted_with);
    case StoredKey::Outcome::kWritten:
      return OnWritten();
    case StoredKey::Outcome::kFailed:
      failing_ = true;
      return Outcome::kFailed;
    case StoredKey::Outcome::kPending:
      break;
  }
  return Outcome::kNothing;
}

JobLog::Outcome JobLog::OnFound(const Versioned& found, const v1::Settings* wanted_with) {
  absl::StatusOr<v1::JobRecord> record = v1::JobRecord();
  if (!found.version.empty()) {
    record = DecodeJobRecord(found.value);
    if (record.ok() && JobId{record->job(), record->run_id()} != id_) {
      record = absl::DataLossError("it is the record of another job");
    }
  }
  if (!record.ok()) {
    key_.Refuse(record.status(), leader_.now);
    failing_ = true;
    return Outcome::kFailed;
  }
  if (record->term() > leader_.term) {
    later_term_ = record->term();
    return Outcome::kOutranked;
  }
  if (claimed_) {
    key_.Retry();
  } else if (wanted_with != nullptr) {
    Claim(*std::move(record), *wanted_with);
  }
  return Outcome::kNothing;
}

// Rule 3: the term goes into the record first, so that no earlier leader can store anything more.
void JobLog::Claim(v1::JobRecord record, const v1::Settings& settings) {
  record_ = std::move(record);
  if (record_.history() == 0) {
    record_.set_job(id_.job);
    record_.set_run_id(id_.run_id);
    record_.set_history(leader_.config.random() | 1);
    *record_.mutable_settings() = settings;
  }
  inherited_ = inherited_ || record_.term() < leader_.term;
  record_.set_term(leader_.term);
  Write();
}

JobLog::Outcome JobLog::OnWritten() {
  failing_ = false;
  if (!std::exchange(claimed_, true)) return Outcome::kClaimed;
  return std::exchange(storing_, false) ? Outcome::kStored : Outcome::kNothing;
}

size_t JobLog::MembersThatFit(const NewEpoch& next) const {
  const size_t limit = leader_.config.max_record_bytes;
  if (limit == 0) return next.members.size();
  size_t bytes = kFixedRecordBytes + next.plan.ByteSizeLong();
  for (const v1::Member& member : next.members) {
    bytes += member.ByteSizeLong() + BytesInEnding(member) + kSpareBytesPerMember +
             kSpareBytesPerBatch * member.first_batches_size();
    if (bytes > limit) return member.index();
  }
  return next.members.size();
}

void JobLog::RecordStart(NewEpoch next) {
  const v1::Plan& plan = next.plan;
  INVARIANT(claimed_ && !storing_);
  INVARIANT(record_.has_plan() == (LatestEnding(record_) != nullptr));
  INVARIANT(plan.epoch() > record_.plan().epoch() && plan.history() == record_.history());
  INVARIANT(plan.holders() >= 1 && HoldersAfter(plan, 0) <= HoldersAfter(plan, 1));
  INVARIANT(plan.members() == next.members.size());
  INVARIANT(plan.members() >= record_.settings().min_replicas() || plan.heal_only());
  storing_ = true;

  if (record_.has_plan()) {
    record_.mutable_past()->RemoveLast();
    if (next.previous) *record_.add_past() = *std::move(next.previous);
    if (record_.past_size() >= kMaxPastEpochs) record_.mutable_past()->DeleteSubrange(0, 1);
  }
  record_.clear_members();
  for (v1::Member& member : next.members) *record_.add_members() = std::move(member);
  *record_.mutable_plan() = std::move(next.plan);
  record_.set_finished(false);
  record_.clear_finished_unix_ms();
  record_.clear_secret();
  for (int i = 0; i < kSecretWords; ++i) {
    absl::StrAppend(record_.mutable_secret(), absl::Hex(leader_.config.random(), absl::kZeroPad16));
  }

  // Old endings give way, so that this epoch's will fit into the store.
  const size_t limit = leader_.config.max_record_bytes;
  if (limit == 0 || record_.past().empty()) return;
  size_t spare = kFixedRecordBytes;
  for (const v1::Member& member : record_.members()) spare += BytesInEnding(member);
  while (!record_.past().empty() && record_.ByteSizeLong() + spare > limit) {
    record_.mutable_past()->DeleteSubrange(0, 1);
  }
}

void JobLog::RecordEnding(v1::PastEpoch ending) {
  INVARIANT(claimed_ && !storing_);
  // An epoch ends once, so an ending that ranks have heard never changes.
  INVARIANT(record_.has_plan() && LatestEnding(record_) == nullptr);
  INVARIANT(ending.epoch() == record_.plan().epoch());
  storing_ = true;
  *record_.add_past() = std::move(ending);
}

void JobLog::RecordFinish(uint64_t step) {
  INVARIANT(record_.has_plan());
  record_.set_finished(true);
  record_.set_finished_unix_ms(leader_.config.unix_ms());
  v1::Dismissal dismissal = MakeDismissal(v1::Dismissal::KIND_FINISHED);
  dismissal.set_lineage(record_.plan().lineage());
  dismissal.set_step(step);
  // Without a run_id, a process that arrives later starts the job afresh.
  CloseRun(id_.run_id.empty() ? leader_.next_birth() : std::numeric_limits<uint64_t>::max(),
           std::move(dismissal));
}

void JobLog::RecordFailure(const absl::Status& why) {
  CloseRun(leader_.next_birth(), MakeDismissal(why));
}

void JobLog::CloseRun(uint64_t births_below, v1::Dismissal dismissal) {
  INVARIANT(claimed_ && record_.has_plan() == (LatestEnding(record_) != nullptr));
  storing_ = true;
  record_.mutable_closure()->set_births_below(births_below);
  *record_.mutable_closure()->mutable_dismissal() = std::move(dismissal);
  // A fatal ending has had its effect, and must not fail the next run too.
  if (record_.has_plan()) record_.mutable_past()->rbegin()->set_fatal(false);
}

void JobLog::Store() {
  INVARIANT(storing_);
  Write();
}

void JobLog::Probe() {
  INVARIANT(claimed_ && !storing_);
  Write();
}

void JobLog::ChangeSettings(const v1::Settings& settings) {
  INVARIANT(claimed_);
  *record_.mutable_settings() = settings;
}

std::vector<Event> JobLog::TakeEvents() {
  INVARIANT(!storing_);
  return std::exchange(events_, {});
}

std::optional<StoredRecord> JobLog::stored() const {
  if (!claimed_ || storing_) return std::nullopt;
  return StoredRecord(record_);
}

void JobLog::Write() {
  INVARIANT(record_.term() == leader_.term);
  record_.set_revision(record_.revision() + 1);
  key_.Write(Encode(record_));
}

}  // namespace lightship::protocol
