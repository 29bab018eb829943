#include "lib/protocol/lighthouse/job_log.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/record.h"
#include "lib/protocol/lighthouse/stored_form.h"

namespace lightship::protocol {
namespace {

constexpr int kSecretWords = 4;
// Room in a record for all that does not grow with the job: names, settings, causes and a closure.
constexpr size_t kFixedRecordBytes = 4 << 10;
// Room for a member's framing and for each of its batch indices, which get longer as they grow.
constexpr size_t kSpareBytesPerMember = 32;
constexpr size_t kSpareBytesPerBatch = 2;
// Room for the envelope of docs/formats.md.
constexpr size_t kEnvelopeBytes = 16;

// Events ride on the writes that happen anyway. Only those that none follows get one of their own.
constexpr Duration kLongestUnwrittenEvent = std::chrono::seconds(10);
constexpr Duration kLongestUnwrittenRecord = std::chrono::hours(1);

// What an epoch's ending may add for a member, which it can list twice.
size_t BytesInEnding(const v1::Member& member) { return 2 * (member.replica().size() + 2); }

bool EndsAsPrepared(const v1::PastEpoch& past, const v1::PreparedChange& change) {
  return past.commits() == change.commits() && past.ending().kind() == v1::Ending::KIND_CLEAN &&
         past.ending().cause().kind() == v1::Cause::KIND_MEMBERSHIP && past.dropped().empty() &&
         past.ending().drained().empty();
}

bool StartsAsPrepared(const NewEpoch& next, const v1::PreparedChange& change) {
  const auto same = [](const auto& a, const auto& b) {
    return a.SerializeAsString() == b.SerializeAsString();
  };
  return same(next.plan, change.plan()) && std::ranges::equal(next.members, change.members(), same);
}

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
  found_finished_ = record->finished();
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
  PackAllAddresses();
  recent_.TakeFrom(record_);
  // Whoever can write the store must not get to choose such a job's secret either.
  if (record_.settings().encrypt()) ClearSecrets(record_);
  if (record_.history() == 0) {
    record_.set_job(id_.job);
    record_.set_run_id(id_.run_id);
    record_.set_history(leader_.config.random() | 1);
    *record_.mutable_settings() = settings;
  }
  if (record_.prepared().epoch() != record_.plan().epoch() || LatestEnding(record_) != nullptr) {
    record_.clear_prepared();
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

size_t JobLog::MembersThatFit(NewEpoch& next) const {
  const size_t limit = leader_.config.max_record_bytes;
  if (limit == 0) return next.members.size();
  size_t bytes = kFixedRecordBytes + next.plan.ByteSizeLong();
  for (v1::Member& member : next.members) {
    bytes += StoredBytes(member, next.plan, leader_.config.most_ranks_stored_whole) +
             BytesInEnding(member) + kSpareBytesPerMember +
             kSpareBytesPerBatch * member.first_batches_size();
    if (bytes > limit) return member.index();
  }
  return next.members.size();
}

bool JobLog::CanPrepare(NewEpoch& next) {
  const size_t limit = leader_.config.max_record_bytes;
  if (limit == 0) return true;
  size_t bytes = kFixedRecordBytes + ForStore().ByteSizeLong() + next.plan.ByteSizeLong();
  for (v1::Member& member : next.members) {
    bytes += StoredBytes(member, next.plan, leader_.config.most_ranks_stored_whole) +
             kSpareBytesPerMember;
  }
  return bytes <= limit && MembersThatFit(next) == next.members.size();
}

void JobLog::RecordStart(NewEpoch next) {
  const v1::Plan& plan = next.plan;
  INVARIANT(claimed_ && !storing_);
  INVARIANT(record_.has_plan() == (LatestEnding(record_) != nullptr));
  INVARIANT(plan.epoch() > record_.plan().epoch() && plan.history() == record_.history());
  INVARIANT(plan.holders() >= 1 && HoldersAfter(plan, 0) <= HoldersAfter(plan, 1));
  INVARIANT(plan.members() == next.members.size());
  INVARIANT(plan.members() >= record_.settings().min_replicas() || plan.heal_only());
  const std::optional<v1::PreparedChange> prepared = std::exchange(prepared_, std::nullopt);
  as_prepared_ = prepared && StartsAsPrepared(next, *prepared);
  if (record_.has_plan()) record_.mutable_past()->RemoveLast();
  ReplaceEpoch(std::move(next), as_prepared_ ? prepared->secret() : NewSecret());
}

void JobLog::RecordPrepared(uint64_t commits, NewEpoch next) {
  INVARIANT(claimed_ && !storing_ && record_.has_plan() && LatestEnding(record_) == nullptr);
  INVARIANT(!record_.has_prepared() && next.plan.epoch() > record_.plan().epoch());
  storing_ = true;
  v1::PreparedChange& change = *record_.mutable_prepared();
  change.set_epoch(record_.plan().epoch());
  change.set_commits(commits);
  *change.mutable_plan() = std::move(next.plan);
  for (v1::Member& member : next.members) *change.add_members() = std::move(member);
  change.set_secret(NewSecret());
  prepared_ = change;
}

void JobLog::RecordPreparedStart(std::optional<v1::PastEpoch> previous) {
  INVARIANT(claimed_ && !storing_ && record_.has_prepared() && !prepared_);
  const v1::PreparedChange change = std::move(*record_.mutable_prepared());
  record_.clear_prepared();
  ReplaceEpoch(
      {change.plan(), {change.members().begin(), change.members().end()}, std::move(previous)},
      change.secret());
}

void JobLog::PackAllAddresses() {
  addresses_.clear();
  for (const v1::Member& member : record_.members()) addresses_.emplace_back(member);
}

std::string JobLog::NewSecret() const {
  std::string secret;
  for (int i = 0; i < kSecretWords; ++i) {
    absl::StrAppend(&secret, absl::Hex(leader_.config.random(), absl::kZeroPad16));
  }
  return secret;
}

// The record must have no ending of the epoch that is replaced.
void JobLog::ReplaceEpoch(NewEpoch next, std::string secret) {
  storing_ = true;
  if (next.previous) *record_.add_past() = *std::move(next.previous);
  if (record_.past_size() >= kMaxPastEpochs) record_.mutable_past()->DeleteSubrange(0, 1);
  record_.clear_members();
  for (v1::Member& member : next.members) *record_.add_members() = std::move(member);
  PackAllAddresses();
  *record_.mutable_plan() = std::move(next.plan);
  record_.set_finished(false);
  record_.clear_finished_unix_ms();
  record_.set_secret(std::move(secret));

  // Old endings give way, so that this epoch's will fit into the store.
  const size_t limit = leader_.config.max_record_bytes;
  if (limit == 0 || record_.past().empty()) return;
  size_t spare = kFixedRecordBytes;
  for (const v1::Member& member : record_.members()) spare += BytesInEnding(member);
  while (!record_.past().empty() && ForStore().ByteSizeLong() + spare > limit) {
    record_.mutable_past()->DeleteSubrange(0, 1);
  }
}

void JobLog::RecordEnding(v1::PastEpoch ending) {
  INVARIANT(claimed_ && !storing_);
  // An epoch ends once, so an ending that ranks have heard never changes.
  INVARIANT(record_.has_plan() && LatestEnding(record_) == nullptr);
  INVARIANT(ending.epoch() == record_.plan().epoch());
  storing_ = true;
  as_prepared_ = prepared_ && EndsAsPrepared(ending, *prepared_);
  if (!as_prepared_) prepared_.reset();
  record_.clear_prepared();
  v1::PastEpoch& past = *record_.add_past() = std::move(ending);
  const size_t limit = leader_.config.max_record_bytes;
  if (limit != 0 && !past.metrics().empty() &&
      ForStore().ByteSizeLong() + kFixedRecordBytes > limit) {
    past.clear_metrics();
  }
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
  as_prepared_ = false;
  prepared_.reset();
  record_.mutable_closure()->set_births_below(births_below);
  *record_.mutable_closure()->mutable_dismissal() = std::move(dismissal);
  // A fatal ending has had its effect, and must not fail the next run too.
  if (record_.has_plan()) record_.mutable_past()->rbegin()->set_fatal(false);
}

bool JobLog::Store() {
  INVARIANT(storing_);
  storing_ = !std::exchange(as_prepared_, false);
  if (storing_) Write();
  return !storing_;
}

void JobLog::Probe() {
  // A write between epochs would take the prepared start out of the store.
  INVARIANT(claimed_ && !storing_ && LatestEnding(record_) == nullptr);
  Write();
}

void JobLog::ChangeSettings(const v1::Settings& settings) {
  INVARIANT(claimed_);
  if (settings.encrypt() != record_.settings().encrypt()) ClearSecrets(record_);
  *record_.mutable_settings() = settings;
}

void JobLog::Emit(Event event) {
  Remember(event);
  leader_.effects.events.push_back(std::move(event));
}

void JobLog::EmitOnceStored(Event event) {
  Remember(event);
  events_.push_back(std::move(event));
}

void JobLog::Remember(Event& event) {
  if (event.kind == Event::Kind::kCommitted) return;
  event.key = leader_.leader + ++leader_.events;
  if (!claimed_) return;
  recent_.Add(event, leader_.config.unix_ms());
  stale_at_ = std::min(stale_at_, leader_.now + kLongestUnwrittenEvent);
}

void JobLog::RecallEvents() {
  recent_.ForEach([&](const std::string& encoded) {
    leader_.effects.events.push_back(
        {.kind = Event::Kind::kRecalled, .job = id_, .encoded = encoded});
  });
}

void JobLog::Revise(const v1::Event& event) {
  if (recent_.Revise(event)) stale_at_ = std::min(stale_at_, leader_.now + kLongestUnwrittenEvent);
}

std::vector<Event> JobLog::TakeEvents() {
  INVARIANT(!storing_);
  return std::exchange(events_, {});
}

std::optional<StoredRecord> JobLog::stored() const {
  if (!claimed_ || storing_) return std::nullopt;
  return StoredRecord(record_, addresses_);
}

v1::JobRecord JobLog::ForStore() {
  return StoredForm(record_, leader_.config.most_ranks_stored_whole);
}

void JobLog::Write() {
  INVARIANT(record_.term() == leader_.term);
  record_.set_revision(record_.revision() + 1);
  record_.set_written_unix_ms(leader_.config.unix_ms());
  const size_t limit = leader_.config.max_record_bytes;
  v1::JobRecord stored = ForStore();
  // Holders are never turned away, and a large job that shrinks may not fit in its longer form.
  if (limit != 0 && stored.ByteSizeLong() + kEnvelopeBytes > limit) stored = StoredForm(record_, 0);
  // Events get only the room that nothing else needs.
  const size_t used = stored.ByteSizeLong() + kEnvelopeBytes;
  recent_.CopyTo(stored, limit == 0 ? RecentEvents::kMostBytes : limit - std::min(limit, used));
  key_.Write(Encode(stored));
  stale_at_ = leader_.now + kLongestUnwrittenRecord;
}

}  // namespace lightship::protocol
