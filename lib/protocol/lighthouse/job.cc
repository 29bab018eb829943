#include "lib/protocol/lighthouse/job.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {
namespace {

using std::chrono::milliseconds;

// How long a job with no ranks stays in memory.
constexpr Duration kIdleLife = std::chrono::minutes(10);
// Searching for stuck ranks reads every report, so it is not done at each tick.
constexpr Duration kCheckInterval = milliseconds(100);
// A tick reads every rank too, so a job of thousands skips some.
constexpr Duration kTickPerRank = std::chrono::microseconds(5);
// Trying to form reads every rank. With more replicas than this it is done at each tick, and not
// for each message, which would take time in the square of their number.
constexpr size_t kMostReplicasToFormAtOnce = 32;

}  // namespace

void LeaderContext::Hangup(SessionId session) {
  if (session == SessionId::kNone) return;
  sessions.erase(session);
  effects.hangups.push_back(session);
}

void LeaderContext::Dismiss(SessionId session, const v1::Dismissal& dismissal) {
  if (session == SessionId::kNone) return;
  *effects.sends.emplace_back(Send{{session}}).message.mutable_dismissal() = dismissal;
  Hangup(session);
}

void LeaderContext::Redirect(SessionId session, v1::Redirect redirect) {
  *effects.sends.emplace_back(Send{{session}}).message.mutable_redirect() = std::move(redirect);
  Hangup(session);
}

Job::Job(JobId id, LeaderContext& reign)
    : id_(std::move(id)), reign_(reign), key_(JobKey(id_), reign.effects), last_seen_(reign.now) {
  key_.Read();
}

void Job::OnStoreReply(const StoreReply& reply) {
  switch (key_.OnReply(reply, reign_.now)) {
    case StoredKey::Outcome::kPending:
      return;
    case StoredKey::Outcome::kFound:
      return OnFound(*reply);
    case StoredKey::Outcome::kFailed:
      return OnStoreFailed();
    case StoredKey::Outcome::kWritten:
      if (std::exchange(store_failed_, false)) {
        Emit(Event::Kind::kStoreRecovered, "", "the job's record can be written again");
      }
      if (!loaded_) return OnLoaded();
      if (storing_) OnStored();
  }
}

void Job::OnFound(const Versioned& found) {
  absl::StatusOr<v1::JobRecord> record = v1::JobRecord();
  if (!found.version.empty()) {
    record = DecodeJobRecord(found.value);
    if (record.ok() && JobId{record->job(), record->run_id()} != id_) {
      record = absl::DataLossError("it is the record of another job");
    }
  }
  if (!record.ok()) {
    key_.Refuse(record.status(), reign_.now);
    return OnStoreFailed();
  }
  if (record->term() > reign_.term) {
    outranked_by_ = record->term();
  } else if (loaded_) {
    key_.Retry();
  } else if (!early_hellos_.empty()) {
    Claim(*std::move(record));
  }
}

// Rule 3: the term goes into the record first, so that no earlier leader can store anything more.
void Job::Claim(v1::JobRecord record) {
  record_ = std::move(record);
  if (record_.history() == 0) {
    record_.set_job(id_.job);
    record_.set_run_id(id_.run_id);
    record_.set_history(reign_.config.random() | 1);
    *record_.mutable_settings() = early_hellos_.begin()->second.settings();
  }
  from_earlier_term_ = from_earlier_term_ || record_.term() < reign_.term;
  record_.set_term(reign_.term);
  Write();
}

void Job::OnLoaded() {
  loaded_ = true;
  loaded_at_ = committed_at_ = last_alive_ = last_arrival_ = reign_.now;
  highest_epoch_ = record_.plan().epoch();
  const uint32_t lanes = record_.settings().ranks_per_replica();
  for (const v1::Member& member : record_.members()) {
    Replica* replica = nullptr;
    if (std::cmp_equal(member.ranks_size(), lanes)) {
      replica = roster_.Entry(member.replica(), lanes, reign_.now).value_or(nullptr);
    }
    members_.push_back(replica);
    if (replica == nullptr) {
      lost_.emplace(member.index(), member.replica() + " had other settings");
      continue;
    }
    replica->member = member.index();
    replica->introduced = true;
    for (int rank = 0; rank < member.ranks_size(); ++rank) {
      replica->ranks[rank].endpoint = member.ranks(rank);
    }
  }
  if (const v1::PastEpoch* past = ended()) {
    for (const std::string& name : past->dropped()) {
      const Replica* replica = roster_.Find(name);
      if (replica != nullptr) lost_.emplace(*replica->member, name + " was dropped");
    }
    for (const std::string& name : past->ending().drained()) {
      Replica* replica = roster_.Find(name);
      if (replica != nullptr) replica->dismissal = MakeDismissal(v1::Dismissal::KIND_DRAINED);
    }
  } else if (record_.has_plan()) {
    ballot_.emplace(record_);
    inherited_ = recovering_ = true;
  }
  if (from_earlier_term_ && record_.has_plan() && !record_.finished()) {
    Emit(Event::Kind::kInherited, "", "");
  }
  for (auto& [session, hello] : std::exchange(early_hellos_, {})) Admit(session, std::move(hello));
}

void Job::OnStoreFailed() {
  absl::Status why = key_.status();
  const bool unreadable = absl::IsDataLoss(why) || absl::IsFailedPrecondition(why);
  if (unreadable) {
    why = absl::Status(why.code(),
                       absl::StrCat(why.message(),
                                    ". It has been left untouched. Restore or remove it, and "
                                    "running trainers carry on; or use another job or run_id"));
  }
  if (!std::exchange(store_failed_, true)) {
    Emit(Event::Kind::kStoreFailed, "", std::string(why.message()));
  }
  for (const auto& [session, hello] : std::exchange(early_hellos_, {})) {
    // A rank that has been in the job may hold its only state, so it is told to keep trying.
    if (unreadable && hello.endpoint().birth() == 0) {
      reign_.Dismiss(session, MakeDismissal(why));
    } else {
      reign_.Redirect(session, TryAgain(std::string(why.message())));
    }
  }
}

void Job::Write() {
  record_.set_revision(record_.revision() + 1);
  key_.Write(Encode(record_));
}

void Job::Store() {
  storing_ = true;
  Write();
}

// Rule 3: only now may ranks and onlookers hear of an epoch's start or ending.
void Job::OnStored() {
  storing_ = false;
  unblocked_at_ = reign_.now;
  for (Event& event : std::exchange(events_once_stored_, {})) {
    reign_.effects.events.push_back(std::move(event));
  }
  if (ended() != nullptr) {
    v1::LighthouseMessage message;
    *message.mutable_verdict() = CurrentVerdict();
    SendToMembers(std::move(message));
  }
  answer_from_ = "";
  AnswerSome();
  Review();
}

void Job::AnswerSome() {
  auto entry = roster_.replicas().lower_bound(*std::exchange(answer_from_, std::nullopt));
  for (size_t answered = 0; entry != roster_.replicas().end(); ++entry) {
    auto& [name, replica] = *entry;
    if (answered >= reign_.config.answers_at_once) {
      answer_from_ = name;
      return;
    }
    for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
      const v1::Report* report = replica.ranks[rank].report.get();
      if (report == nullptr || !(report->has_join() || report->finished())) continue;
      Answer({&replica, rank});
      ++answered;
    }
  }
}

void Job::OnPause(Duration length) {
  // Ranks give up on a lighthouse that is silent for too long. Their closed streams are no deaths.
  if (loaded_ && length >= heartbeat_timeout() / 2) {
    lenient_until_ = reign_.now + heartbeat_timeout();
  }
}

void Job::Tick() {
  if (loaded_ || !early_hellos_.empty()) key_.Tick(reign_.now);
  if (answer_from_) AnswerSome();
  if (!loaded_ || reign_.now < next_tick_) return;
  const auto ranks =
      static_cast<int64_t>(roster_.replicas().size()) * record_.settings().ranks_per_replica();
  next_tick_ = reign_.now + std::min(ranks * kTickPerRank, kCheckInterval);
  CheckRanks();
  if (reign_.now >= next_check_) {
    next_check_ = reign_.now + kCheckInterval;
    for (auto& [name, replica] : roster_.replicas()) CheckReplicaGroup(replica);
    CheckLanes();
    CheckStragglers();
    roster_.Prune();
  }
  if (recovering_ && !storing_) Recover();
  Review(/*on_tick=*/true);
  if (running()) ProbeStore();
  DismissLeavers();
}

void Job::Review(bool on_tick) {
  if (storing_ || outranked_by_ != 0) return;
  if (running()) {
    Decide();
  } else if (on_tick || roster_.replicas().size() <= kMostReplicasToFormAtOnce) {
    Form();
  }
}

bool Job::expired() const {
  if (key_.unanswered() || !early_hellos_.empty()) return false;
  // One that could not be loaded lingers, so that its trouble is reported once and not each time.
  const Duration life = loaded_ ? kIdleLife : Duration(std::chrono::seconds(10));
  return !storing_ && reign_.now - last_seen_ >= life;
}

std::string Job::StallReason() const {
  if (storing_ && store_failed_) {
    return absl::StrCat("waiting for the store: ", key_.status().message());
  }
  if (recovering_) return "waiting for the last quorum to report to a new lighthouse";
  return waiting_for_;
}

Event Job::MakeEvent(Event::Kind kind, std::string replica, std::string text) const {
  return {kind, id_, std::move(replica), record_.plan().epoch(), step(), std::move(text)};
}

void Job::Emit(Event::Kind kind, std::string replica, std::string text) {
  reign_.effects.events.push_back(MakeEvent(kind, std::move(replica), std::move(text)));
}

void Job::EmitOnceStored(Event::Kind kind, std::string replica, std::string text) {
  events_once_stored_.push_back(MakeEvent(kind, std::move(replica), std::move(text)));
}

const v1::PastEpoch* Job::ended() const {
  if (record_.past().empty()) return nullptr;
  const v1::PastEpoch& latest = *record_.past().rbegin();
  return latest.epoch() == record_.plan().epoch() ? &latest : nullptr;
}

uint64_t Job::step() const {
  const v1::PastEpoch* past = ended();
  return StepAfter(record_.plan(), past != nullptr ? past->commits()
                                   : ballot_       ? ballot_->round()
                                                   : 0);
}

bool Job::closed(const RankState& rank) const {
  return rank.endpoint.birth() != 0 && rank.endpoint.birth() < record_.closure().births_below();
}

bool Job::eligible(const Replica& replica) const {
  return !replica.dismissal &&
         std::ranges::none_of(replica.ranks, [&](const RankState& rank) { return closed(rank); });
}

bool Job::gone(const RankState& rank) const {
  return !rank.alive && reign_.now - rank.heard >= heartbeat_timeout();
}

Duration Job::heartbeat_timeout() const {
  return milliseconds(record_.settings().heartbeat_timeout_ms());
}

Duration Job::straggler_timeout() const {
  return milliseconds(record_.settings().straggler_timeout_ms());
}

Duration Job::restart_grace() const { return milliseconds(record_.settings().restart_grace_ms()); }

}  // namespace lightship::protocol
