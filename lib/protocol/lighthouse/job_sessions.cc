// Admitting, hearing, answering and losing ranks.

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/common/validate.h"
#include "lib/protocol/lighthouse/job.h"

namespace lightship::protocol {
namespace {

absl::Status Replaced(const std::string& replica) {
  return absl::AbortedError(
      absl::StrCat("a newer process has taken the replica name ", base::Quoted(replica),
                   ", or an operator has evicted this one. Restart all the ranks of a replica "
                   "together, and give each replica a name of its own"));
}

auto ProgressKey(const v1::Report& report) {
  return std::tuple(report.epoch(), report.round(), report.parked(), report.has_join(),
                    report.lane().waiting_in(), report.gradients().waiting_in());
}

}  // namespace

void Job::OnHello(SessionId session, v1::Hello hello) {
  last_seen_ = reign_.now;
  if (!loaded_) {
    early_hellos_.emplace(session, std::move(hello));
    // The last read claimed nothing if its ranks had all left by the time it came back.
    return key_.Read();
  }
  Admit(session, std::move(hello));
  Review();
}

void Job::Admit(SessionId session, v1::Hello hello) {
  v1::Endpoint& endpoint = *hello.mutable_endpoint();
  const bool fresh = endpoint.birth() == 0;
  if (fresh) {
    endpoint.set_birth(reign_.next_birth());
    ++reign_.births;
  }
  // A rank that comes back is let in, since it may be owed a verdict.
  if (fresh && !storing_ && endpoint.birth() < record_.closure().births_below()) {
    return reign_.Dismiss(session, record_.closure().dismissal());
  }
  if (!AgreeOnSettings(session, hello)) return;
  const auto entry =
      roster_.Entry(hello.replica(), hello.settings().ranks_per_replica(), reign_.now);
  if (!entry.ok()) return Refuse(session, hello, entry.status());
  Replica& replica = **entry;

  const Roster::Arrival arrival = Roster::Judge(replica, hello.rank(), endpoint);
  if (arrival == Roster::Arrival::kRetired) return Refuse(session, hello, Replaced(replica.name));
  if (arrival == Roster::Arrival::kReplaces) {
    Lose(replica, replica.name + " was replaced by a new process");
    SendAway(replica, MakeDismissal(Replaced(replica.name)));
    Roster::Retire(replica, endpoint.birth(), reign_.now);
  }
  const Seat seat{&replica, hello.rank()};
  reign_.Hangup(roster_.Detach(seat));
  roster_.Attach(seat, session, endpoint, reign_.now);
  seat.state().node = hello.node();
  replica.overlapped_heal = hello.overlapped_heal();
  highest_epoch_ = std::max(highest_epoch_, hello.epoch());
  last_arrival_ = reign_.now;
  if (!closed(seat.state())) last_alive_ = reign_.now;

  v1::Welcome& welcome =
      *reign_.effects.sends.emplace_back(Send{{session}}).message.mutable_welcome();
  welcome.set_term(reign_.term);
  welcome.set_leader(reign_.leader);
  welcome.set_birth(seat.state().endpoint.birth());
}

bool Job::AgreeOnSettings(SessionId session, const v1::Hello& hello) {
  const std::string difference = Difference(hello.settings(), record_.settings());
  if (difference.empty()) return true;
  const bool in_use = std::ranges::any_of(roster_.replicas(), [&](const auto& entry) {
    return std::ranges::any_of(entry.second.ranks,
                               [&](const RankState& rank) { return rank.alive && !closed(rank); });
  });
  if (in_use || hello.endpoint().birth() < record_.closure().births_below()) {
    Refuse(session, hello,
           absl::FailedPreconditionError(
               absl::StrCat(difference, ". All the ranks of job ", base::Quoted(id_.job),
                            " must agree: use its settings, or another job or run_id")));
    return false;
  }
  const bool may_return = record_.has_plan() && !record_.finished();
  // Those that return would be refused, and may hold the only state.
  const Duration grace = std::max(heartbeat_timeout(), restart_grace());
  if (storing_ || (may_return && reign_.now - last_alive_ < grace)) {
    reign_.Redirect(session,
                    TryAgain("the job's ranks had other settings, and may be about to return"));
    return false;
  }
  // Nobody is left who uses the old settings. The new ones are stored with the next quorum.
  for (auto& [name, replica] : roster_.replicas()) {
    Lose(replica, name + " had other settings");
    SendAway(replica, replica.dismissal.value_or(record_.closure().dismissal()));
  }
  roster_.Clear();
  *record_.mutable_settings() = hello.settings();
  return true;
}

void Job::Refuse(SessionId session, const v1::Hello& hello, const absl::Status& why) {
  Emit(Event::Kind::kRefused, hello.replica(),
       absl::StrCat(RankName(hello.replica(), hello.rank()), " was refused: ", why.message()));
  reign_.Dismiss(session, MakeDismissal(why));
}

// For a replica whose entry is about to be emptied or erased.
void Job::SendAway(Replica& replica, const v1::Dismissal& dismissal) {
  for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
    reign_.Dismiss(roster_.Detach({&replica, rank}), dismissal);
  }
  if (replica.member) members_[*replica.member] = nullptr;
}

void Job::HangUpAll() {
  for (const auto& [session, hello] : std::exchange(early_hellos_, {})) reign_.Hangup(session);
  for (auto& [name, replica] : roster_.replicas()) {
    for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
      reign_.Hangup(roster_.Detach({&replica, rank}));
    }
  }
}

void Job::OnClose(SessionId session, bool rank_gone) {
  early_hellos_.erase(session);
  const std::optional<Seat> seat = roster_.Find(session);
  if (!seat) return;
  roster_.Detach(*seat);
  if (!rank_gone || reign_.now < lenient_until_) {
    seat->state().heard = reign_.now;
    return;
  }
  Drop(*seat, "died or left");
  Review();
}

void Job::CheckRanks() {
  for (auto& [name, replica] : roster_.replicas()) {
    for (uint32_t index = 0; index < replica.ranks.size(); ++index) {
      const RankState& rank = replica.ranks[index];
      if (!rank.alive) continue;
      last_seen_ = reign_.now;
      if (!closed(rank)) last_alive_ = reign_.now;
      if (reign_.now - rank.heard < heartbeat_timeout()) continue;
      Drop({&replica, index},
           absl::StrCat("was silent for ", base::FormatDuration(heartbeat_timeout()),
                        " (heartbeat_timeout)"));
    }
  }
}

void Job::Drop(const Seat& seat, const std::string& how) {
  Replica& replica = *seat.replica;
  const std::string why = absl::StrCat(RankName(replica.name, seat.rank), " ", how);
  reign_.Hangup(roster_.Detach(seat));
  if (eligible(replica) && !finishing_) {
    for (const RankState& sibling : replica.ranks) {
      Cancel(sibling, /*replica_group=*/true, MakeCause(v1::Cause::KIND_LOST, why));
    }
  }
  Lose(replica, why);
  Roster::MarkDead(seat);
}

void Job::Lose(Replica& replica, const std::string& why) {
  const bool news = eligible(replica) && !finishing_ && replica.introduced && replica.whole();
  if (news) Emit(Event::Kind::kLost, replica.name, why);
  if (replica.member && lost_.emplace(*replica.member, why).second) {
    // A death breaks links, and the votes that say so often arrive first.
    ForgiveAborts();
  }
}

void Job::OnReport(SessionId session, v1::Report incoming) {
  const std::optional<Seat> seat = roster_.Find(session);
  if (!seat) return;
  Replica& replica = *seat->replica;
  RankState& rank = seat->state();
  if (const absl::Status valid = Validate(incoming); !valid.ok()) {
    reign_.Dismiss(roster_.Detach(*seat), MakeDismissal(base::Annotate(valid, "malformed report")));
    Drop(*seat, "sent a malformed report");
    return Review();
  }
  NoteProgress(rank, incoming);
  rank.report = std::make_shared<const v1::Report>(std::move(incoming));
  const v1::Report& report = *rank.report;
  replica.drain = replica.drain || report.drain();
  const bool was_ready = replica.ready;
  UpdateReady(replica);
  if (running() && replica.member) Count(*seat);
  const bool finishes =
      report.finished() && !closed(rank) && !report.position().damaged() && record_.has_plan() &&
      report.position().lineage() == record_.plan().lineage() && report.position().step() >= step();
  if (finishes) finishing_ = true;
  Answer(*seat);
  if (running() || finishes || replica.ready != was_ready) Review();
  if (replica.ready && !was_ready && running()) ProbeStore();
}

void Job::NoteProgress(RankState& rank, const v1::Report& report) {
  rank.heard = reign_.now;
  if (!report.has_join() || rank.entered_epoch != report.epoch()) {
    rank.quorum_in_flight_until = Time::min();
  }
  rank.entered_epoch = report.epoch();
  rank.heal_bytes = report.heal_bytes();
  if (rank.report == nullptr || ProgressKey(*rank.report) != ProgressKey(report)) {
    rank.stalled_since = reign_.now;
  }
  if (report.excused() || (rank.report && rank.report->heal_bytes() != report.heal_bytes())) {
    excused_at_ = reign_.now;
  }
}

void Job::UpdateReady(Replica& replica) {
  bool ready = true;
  for (uint32_t rank = 0; ready && rank < replica.ranks.size(); ++rank) {
    const v1::Report* report = replica.ranks[rank].report.get();
    ready = report != nullptr && report->has_join() && !HasEpochToRun({&replica, rank});
  }
  if (ready && !replica.ready) {
    replica.ready_since = reign_.now;
    if (eligible(replica) && !std::exchange(replica.introduced, true)) {
      last_arrival_ = reign_.now;
      Emit(Event::Kind::kArrived, replica.name, replica.name + " asks to join");
    }
  }
  replica.ready = ready;
}

// A replica that asks to leave while it waits is in no epoch, so nothing has to be stored.
void Job::DismissLeavers() {
  if (storing_) return;
  for (auto& [name, replica] : roster_.replicas()) {
    const bool broken =
        std::ranges::any_of(replica.ranks, [&](const RankState& rank) { return gone(rank); });
    if (!replica.drain || replica.dismissal || !(replica.ready || broken)) continue;
    replica.dismissal = MakeDismissal(v1::Dismissal::KIND_DRAINED);
    if (replica.ready) Emit(Event::Kind::kDrained, name, name + " was drained while it waited");
    for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
      if (replica.ranks[rank].report != nullptr) Answer({&replica, rank});
    }
  }
}

// Says whatever the rank's latest report shows it to be missing.
void Job::Answer(const Seat& seat) {
  RankState& rank = seat.state();
  const v1::Report& report = *rank.report;
  const bool asks = report.has_join() || report.finished();
  v1::LighthouseMessage message;
  if (storing_) {
    const v1::PastEpoch* past = ended();
    if (past != nullptr && report.epoch() == past->epoch() && WaitsInLane(report) &&
        !Benign(past->ending().cause())) {
      Cancel(rank, /*replica_group=*/false, past->ending().cause());
    }
  } else if (auto verdict = report.finished() ? std::nullopt : VerdictFor(report)) {
    *message.mutable_verdict() = *std::move(verdict);
  } else if (report.has_join() && reign_.now < rank.quorum_in_flight_until) {
    // Heartbeats cross a quorum. In a large job, repeating it for each would bury the lighthouse.
  } else if (auto quorum = report.has_join() ? QuorumFor(seat) : std::nullopt) {
    rank.quorum_in_flight_until = reign_.now + heartbeat_timeout() / 2;
    *message.mutable_quorum() = *std::move(quorum);
  } else if (asks && closed(rank)) {
    *message.mutable_dismissal() = record_.closure().dismissal();
  } else if (report.has_join() && seat.replica->dismissal) {
    *message.mutable_dismissal() = *seat.replica->dismissal;
  } else if (report.finished() && !finishing_) {
    *message.mutable_dismissal() = MakeDismissal(v1::Dismissal::KIND_FINISHED);
  }
  if (message.body_case() == v1::LighthouseMessage::BODY_NOT_SET) {
    if (!report.heartbeat()) return;
    std::string reason;
    if (report.has_join()) reason = WaitingFor(*seat.replica);
    if (report.parked()) reason = StallReason();
    message.mutable_pulse()->set_waiting_for(base::Printable(reason, kMaxTextBytes));
  }
  reign_.effects.sends.push_back({{rank.session}, std::move(message)});
}

std::optional<v1::Verdict> Job::VerdictFor(const v1::Report& report) const {
  if (report.epoch() == 0 || report.ended()) return std::nullopt;
  const bool ours =
      report.history() == record_.history() && report.epoch() <= record_.plan().epoch();
  if (ours && report.epoch() == record_.plan().epoch()) {
    if (running() && ballot_->round() <= report.round()) return std::nullopt;
    return CurrentVerdict();
  }
  v1::Verdict verdict;
  verdict.set_epoch(report.epoch());
  if (const v1::PastEpoch* past = ours ? FindPast(record_, report.epoch()) : nullptr) {
    verdict.set_commits(past->commits());
    *verdict.mutable_ending() = past->ending();
    return verdict;
  }
  v1::Ending& ending = *verdict.mutable_ending();
  ending.set_kind(ours ? v1::Ending::KIND_UNKNOWN : v1::Ending::KIND_FORGOTTEN);
  *ending.mutable_cause() = MakeCause(
      v1::Cause::KIND_LOST, ours ? "this rank was away for so long that its epoch is forgotten"
                                 : "the lighthouse's store was wiped");
  return verdict;
}

v1::Verdict Job::CurrentVerdict() const {
  v1::Verdict verdict;
  verdict.set_epoch(record_.plan().epoch());
  if (const v1::PastEpoch* past = ended()) {
    verdict.set_commits(past->commits());
    *verdict.mutable_ending() = past->ending();
  } else {
    verdict.set_commits(ballot_->round());
  }
  if (verdict.commits() > 0 && verdict.commits() == metrics_round_) {
    verdict.mutable_metrics()->Add(metrics_.begin(), metrics_.end());
  }
  return verdict;
}

const v1::PastEpoch* Job::UnclaimedEpoch(const Seat& seat, const v1::Member** member) const {
  const RankState& rank = seat.state();
  for (const v1::PastEpoch& past : record_.past()) {
    if (past.epoch() <= rank.report->epoch()) continue;
    for (const v1::Member& candidate : past.unclaimed()) {
      if (std::cmp_less(seat.rank, candidate.ranks_size()) &&
          candidate.ranks(static_cast<int>(seat.rank)).incarnation() ==
              rank.endpoint.incarnation()) {
        if (member != nullptr) *member = &candidate;
        return &past;
      }
    }
  }
  return nullptr;
}

bool Job::HasEpochToRun(const Seat& seat) const {
  return (seat.replica->member && seat.state().report->epoch() < record_.plan().epoch()) ||
         UnclaimedEpoch(seat, nullptr) != nullptr;
}

// A rank runs every epoch that named it, however late, because its siblings may be inside it.
std::optional<v1::Quorum> Job::QuorumFor(const Seat& seat) const {
  const v1::Member* member = nullptr;
  if (const v1::PastEpoch* past = UnclaimedEpoch(seat, &member)) {
    v1::Quorum quorum;
    *quorum.mutable_plan() = past->plan();
    *quorum.mutable_member() = *member;
    return quorum;
  }
  if (!HasEpochToRun(seat)) return std::nullopt;
  return MakeQuorum(record_, *seat.replica->member, seat.rank);
}

std::string Job::WaitingFor(const Replica& replica) const {
  std::vector<std::string> absent;
  for (uint32_t rank = 0; !replica.ready && rank < replica.ranks.size(); ++rank) {
    if (!replica.ranks[rank].alive) absent.push_back(RankName(replica.name, rank));
  }
  if (!absent.empty()) return "waiting for the rest of this replica: " + base::ListOf(absent);
  if (std::string reason = StallReason(); !reason.empty() || !running()) return reason;
  if (!replica.ready) return "";
  if (reign_.now < replica.reputation.held_until) {
    return "held back for a while, after being blamed for three aborts in a row";
  }
  if (record_.plan().members() >= MostMembers(record_.settings())) {
    return absl::StrCat("waiting as a spare: the job has ", record_.plan().members(),
                        " replicas (max_replicas)");
  }
  return reign_.store_healthy && !store_failed_ ? "waiting for the next commit, to join after it"
                                                : "waiting for the lighthouse's store to come back";
}

void Job::SendToMembers(v1::LighthouseMessage message) {
  Send send{.message = std::move(message)};
  for (const Replica* member : members_) {
    if (member == nullptr) continue;
    for (const RankState& rank : member->ranks) {
      // One that has not reported may not have adopted the term.
      if (rank.report != nullptr) send.to.push_back(rank.session);
    }
  }
  if (!send.to.empty()) reign_.effects.sends.push_back(std::move(send));
}

void Job::Cancel(const RankState& rank, bool replica_group, const v1::Cause& cause) {
  if (rank.report == nullptr || rank.report->epoch() == 0) return;
  v1::Cancel& cancel =
      *reign_.effects.sends.emplace_back(Send{{rank.session}}).message.mutable_cancel();
  cancel.set_epoch(rank.report->epoch());
  cancel.set_replica_group(replica_group);
  *cancel.mutable_cause() = cause;
}

}  // namespace lightship::protocol
