#include "tests/simulator/checker.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"

namespace lightship::sim {
namespace {

bool SameEnding(const v1::PastEpoch& past, uint64_t commits, const v1::Ending& ending) {
  return past.commits() == commits && past.ending().kind() == ending.kind();
}

uint64_t FinalStep(const History::Epoch& epoch) {
  return epoch.plan.step() + (epoch.plan.heal_only() ? 0 : epoch.ending->commits());
}

// Finds a replica that may go on training, and whose ranks have all told this lighthouse that they
// hold the epoch's last commit.
std::optional<std::string> FindHolder(const Sessions& sessions, const v1::JobRecord& record,
                                      const History::Epoch& epoch) {
  std::map<std::string, uint32_t> holding;
  for (const auto& [id, session] : sessions) {
    if (session.hello.job() != record.job() || !session.position || session.drain ||
        session.birth < record.closure().births_below() || session.position->damaged() ||
        session.position->lineage() != epoch.plan.lineage() ||
        session.position->step() != FinalStep(epoch)) {
      continue;
    }
    const std::string& replica = session.hello.replica();
    if (++holding[replica] == record.settings().ranks_per_replica()) return replica;
  }
  return std::nullopt;
}

// The sessions of the processes that a member of a planned epoch consists of.
std::vector<const Session*> SessionsOf(const Sessions& sessions, const v1::Member& member) {
  std::vector<const Session*> found;
  for (const auto& [id, session] : sessions) {
    const uint32_t rank = session.hello.rank();
    if (session.position && std::cmp_less(rank, member.ranks_size()) &&
        session.hello.endpoint().incarnation() ==
            member.ranks(static_cast<int>(rank)).incarnation()) {
      found.push_back(&session);
    }
  }
  return found;
}

// Finds a member that is to be healed although all its ranks have what its donor has.
std::optional<std::string> FindNeedlessHeal(const Sessions& sessions, const v1::JobRecord& record) {
  const std::vector<const Session*> source = SessionsOf(sessions, record.members(0));
  if (source.empty() || source[0]->position->lineage() == 0) return std::nullopt;
  const std::string state = source[0]->position->SerializeAsString();
  for (int index = static_cast<int>(record.plan().holders()); index < record.members_size();
       ++index) {
    const auto current = std::ranges::count_if(
        SessionsOf(sessions, record.members(index)),
        [&](const Session* rank) { return rank->position->SerializeAsString() == state; });
    if (current >= record.members(index).ranks_size()) return record.members(index).replica();
  }
  return std::nullopt;
}

bool SizeIsRight(const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  const v1::Settings& settings = record.settings();
  const auto whole = [&](const v1::Member& member) {
    return std::cmp_equal(member.ranks_size(), settings.ranks_per_replica());
  };
  return plan.members() >= settings.min_replicas() &&
         (settings.max_replicas() == 0 || plan.members() <= settings.max_replicas()) &&
         plan.holders() >= (plan.heal_only() ? 1 : settings.min_replicas()) &&
         std::ranges::all_of(record.members(), whole);
}

// Whether the epoch's ending drops every holder, as a straggler or to be held back.
bool SendsLastHolderAway(const History::Epoch& epoch) {
  const v1::Cause::Kind cause = epoch.ending->ending().cause().kind();
  if (cause != v1::Cause::KIND_STRAGGLER && cause != v1::Cause::KIND_VETO) return false;
  return std::all_of(epoch.members.begin(), epoch.members.begin() + epoch.plan.holders(),
                     [&](const v1::Member& holder) {
                       return std::ranges::count(epoch.ending->dropped(), holder.replica()) > 0;
                     });
}

bool HealsInRetry(const History::Epoch& before, const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  return before.ending->ending().cause().kind() != v1::Cause::KIND_MEMBERSHIP &&
         plan.lineage() == before.plan.lineage() && plan.members() > plan.holders() &&
         plan.members() > record.settings().min_replicas();
}

void NotePaths(World& world, const History::Epoch& epoch) {
  const v1::Ending& ending = epoch.ending->ending();
  const v1::Cause::Kind cause = ending.cause().kind();
  if (ending.kind() == v1::Ending::KIND_UNKNOWN) world.Reach(Path::kEndingUnknown);
  if (cause == v1::Cause::KIND_STRAGGLER) world.Reach(Path::kStraggler);
  if (cause == v1::Cause::KIND_MISMATCH) world.Reach(Path::kMismatch);
  if (!ending.diverged().empty()) world.Reach(Path::kDiverged);
  if (!ending.drained().empty()) world.Reach(Path::kDrained);
  if (cause == v1::Cause::KIND_MEMBERSHIP && epoch.ending_term > epoch.term) {
    world.Reach(Path::kInheritedEpochChanged);
  }
}

}  // namespace

History& Checker::history(const std::string& job) {
  const auto found = jobs_.find(job);
  if (found != jobs_.end()) return found->second;
  return jobs_.emplace(job, History{.world = world_, .wiped = wiped_}).first->second;
}

void Checker::OnReport(Session& session, const v1::Report& report) {
  session.position = report.position();
  session.drain |= report.drain();
  session.joining = report.has_join();
  session.history = report.history();
  History& job = history(session.hello.job());
  const History::Epoch* epoch = job.Find(report.history(), report.epoch());
  if (epoch == nullptr || epoch->ending || epoch->term >= session.term) return;
  world_.Reach(Path::kHandover);
  const auto [known, first] =
      commits_known_.try_emplace({&job, session.term, report.epoch()}, report.round());
  if (report.round() > known->second) {
    world_.Reach(Path::kCommitLearnedFromRank);
    known->second = report.round();
  }
}

void Checker::OnAnnounced(Session& session, const v1::LighthouseMessage& message) {
  if (message.has_pulse()) return;
  History& job = history(session.hello.job());
  if (message.has_welcome()) {
    session.term = message.welcome().term();
    session.birth = message.welcome().birth();
    if (std::ranges::none_of(job.terms,
                             [&](auto& claim) { return claim.second >= session.term; })) {
      job.Breach(kStoredFirst, "term ", session.term, " welcomes a rank before it has the record");
    }
  } else if (message.has_quorum()) {
    const v1::Plan& plan = message.quorum().plan();
    if (job.Find(plan.history(), plan.epoch()) == nullptr) {
      job.Breach(kStoredFirst, "the start of epoch ", plan.epoch());
    }
  } else if (message.has_verdict()) {
    CheckVerdict(job, session, message.verdict());
  } else if (message.dismissal().kind() == v1::Dismissal::KIND_FINISHED) {
    if (session.joining && !job.finish) job.Breach(kStoredFirst, "the job's finish");
  } else if (absl::StrContains(message.redirect().reason(), "term is behind")) {
    world_.Reach(Path::kTermBehind);
  }
}

void Checker::CheckVerdict(History& job, const Session& session, const v1::Verdict& verdict) {
  if (!verdict.has_ending()) {
    if (session.term < job.latest.term()) world_.Reach(Path::kTwoLeaders);
    const auto known = commits_known_.find({&job, session.term, verdict.epoch()});
    if (known != commits_known_.end()) known->second = std::max(known->second, verdict.commits());
    return;
  }
  // The other kinds say only that the record has nothing to tell.
  const v1::Ending::Kind kind = verdict.ending().kind();
  if (kind != v1::Ending::KIND_CLEAN && kind != v1::Ending::KIND_ABORTED) return;
  const bool stored = std::ranges::any_of(job.terms, [&](const auto& claim) {
    const History::Epoch* epoch = job.Find(claim.first, verdict.epoch());
    return epoch != nullptr && epoch->ending &&
           SameEnding(*epoch->ending, verdict.commits(), verdict.ending());
  });
  if (!stored) job.Breach(kStoredFirst, "the ending of epoch ", verdict.epoch());
}

void Checker::OnWriteBegun(const std::string& value, const Sessions& sessions) {
  const auto record = protocol::DecodeJobRecord(value);
  if (!record.ok()) return world_.Violate(kWellFormed, record.status().ToString());
  History& job = history(record->job());
  const v1::Plan& plan = record->plan();
  // Only the first try counts, since a holder may turn up while the write is being repeated.
  if (!proposed_.emplace(&job, record->term(), plan.epoch()).second) return;
  const History::Epoch* before = job.Find(plan.history(), job.latest.plan().epoch());
  if (before == nullptr || !before->ending || plan.epoch() <= before->plan.epoch() ||
      record->term() != job.latest.term()) {
    return;
  }
  if (const auto healed = FindNeedlessHeal(sessions, *record)) {
    job.Breach(kNoNeedlessHeal, "epoch ", plan.epoch(), " heals ", *healed);
  }
  const std::vector<const Session*> source = SessionsOf(sessions, record->members(0));
  if (plan.heal_only() && plan.holders() == 1 && std::ranges::any_of(source, &Session::drain)) {
    handovers_.emplace(plan.history(), plan.epoch());
  }
  // State from before a wipe may overrule a lineage that has not come as far.
  const bool outrun =
      plan.step() > FinalStep(*before) && !source.empty() && source[0]->history != plan.history();
  if (plan.lineage() == before->plan.lineage() || job.latest.finished() || outrun ||
      before->ending->ending().kind() == v1::Ending::KIND_UNKNOWN) {
    return;
  }
  if (const auto holder = FindHolder(sessions, *record, *before)) {
    job.Breach(kHolderKeepsLineage, "epoch ", plan.epoch(), " passes over ", *holder);
  }
}

void Checker::OnStored(const std::string& key, const std::string& value) {
  if (key == protocol::kLeaderKey) {
    OnLeaderStored(protocol::DecodeLeaderRecord(value).value());
  } else if (auto record = protocol::DecodeJobRecord(value); record.ok()) {
    if (world_.trace != nullptr) world_.Trace("stored: ", record->ShortDebugString());
    OnJobStored(*std::move(record));
  }
}

void Checker::OnWriteRefused(const std::string& key, const std::string& value) {
  if (key == protocol::kLeaderKey) return;
  const auto record = protocol::DecodeJobRecord(value);
  if (record.ok() && record->term() < history(record->job()).latest.term()) {
    world_.Reach(Path::kWriteFenced);
  }
}

void Checker::OnWiped() {
  wiped_ = true;
  leader_.Clear();
  for (auto& [name, job] : jobs_) job.wiped = job.record_wiped = true;
}

void Checker::OnLeaderStored(const v1::LeaderRecord& leader) {
  if (leader.term() < leader_.term() ||
      (leader.term() == leader_.term() && leader.leader() != leader_.leader() && !wiped_)) {
    world_.Violate(kTermsGrow, absl::StrCat(leader.address(), " stores term ", leader.term(),
                                            " over term ", leader_.term()));
  }
  leader_ = leader;
}

void Checker::OnJobStored(v1::JobRecord record) {
  History& job = history(record.job());
  const bool store_is_empty = std::exchange(job.record_wiped, false);
  uint64_t& term = job.terms[record.history()];
  if (record.term() < term) {
    job.forked = job.forked || job.wiped;
    job.Breach(kTermsGrow, "term ", record.term(), " writes after term ", term);
  }
  term = std::max(term, record.term());
  if (record.history() == job.latest.history() &&
      record.plan().epoch() < job.latest.plan().epoch()) {
    // A delayed write that expects no record can land after another wipe.
    job.forked = job.forked || store_is_empty;
    job.Breach(kEpochsGrow, "epoch ", record.plan().epoch(), " is stored over a later one");
  }
  if (record.has_plan()) OnStarted(job, record);
  for (const v1::PastEpoch& past : record.past()) OnEnded(job, record, past);
  if (record.finished() && !job.finish) job.finish = record.closure();
  if (record.closure().dismissal().kind() == v1::Dismissal::KIND_ERROR) {
    world_.Reach(Path::kJobFailed);
  }
  job.latest = std::move(record);
}

void Checker::OnStarted(History& job, const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  if (const History::Epoch* known = job.Find(plan.history(), plan.epoch())) {
    if (known->plan.SerializeAsString() != plan.SerializeAsString()) {
      job.Breach(kEpochsGrow, "two epochs have the number ", plan.epoch());
    }
    return;
  }
  const bool handover = handovers_.contains({plan.history(), plan.epoch()});
  if (handover) world_.Reach(Path::kStateHandedOver);
  if (!SizeIsRight(record) && !handover) job.Breach(kQuorumSize, plan.ShortDebugString());
  if (job.finish && !record.run_id().empty() && !job.wiped) {
    job.Breach(kEndingStands, "epoch ", plan.epoch(), " starts after the run has finished");
  }
  // After a wipe, two lighthouses may each write a record of their own.
  const History::Epoch* before = job.Find(plan.history(), job.latest.plan().epoch());
  if (before != nullptr && job.latest.history() == plan.history()) {
    if (!before->ending) {
      job.Breach(kStoredFirst, "epoch ", plan.epoch(), " starts before the last has ended");
    } else if (before->plan.lineage() == plan.lineage() && FinalStep(*before) != plan.step()) {
      job.Breach(kEqualState, "epoch ", plan.epoch(), " does not start where the last ended");
    } else if (HealsInRetry(*before, record) && !handover) {
      job.Breach(kQuorumSize, "epoch ", plan.epoch(), " takes a newcomer into a retry");
    } else if (FinalStep(*before) > plan.step() && !job.latest.finished() &&
               plan.rollback().empty()) {
      job.Breach(kHolderKeepsLineage, "epoch ", plan.epoch(), " rolls back in silence");
    }
  }
  if (plan.members() > protocol::kFullMeshLimit) world_.Reach(Path::kLargeQuorum);
  const auto holders = record.members().begin() + plan.holders();
  if (!std::ranges::is_sorted(record.members().begin(), holders, std::greater(),
                              &v1::Member::batch_count)) {
    world_.Reach(Path::kSharesChanged);
  }
  if (!plan.rollback().empty()) world_.Reach(Path::kRollback);
  job.epochs[{plan.history(), plan.epoch()}] = {
      .plan = plan,
      .members = {record.members().begin(), record.members().end()},
      .term = record.term()};
}

void Checker::OnEnded(History& job, const v1::JobRecord& record, const v1::PastEpoch& past) {
  History::Epoch* epoch = job.Find(record.history(), past.epoch());
  if (epoch == nullptr) return job.Breach(kStoredFirst, "epoch ", past.epoch(), " never started");
  if (epoch->ending) {
    if (!SameEnding(*epoch->ending, past.commits(), past.ending())) {
      job.Breach(kEndingStands, "epoch ", past.epoch(), " is given a second ending");
    }
    return;
  }
  epoch->ending = past;
  epoch->ending_term = record.term();
  NotePaths(world_, *epoch);
  if (SendsLastHolderAway(*epoch)) job.Breach(kLastHolderStays, "epoch ", past.epoch());
  if (past.ending().kind() == v1::Ending::KIND_UNKNOWN) {
    job.any_unknown = true;
  } else if (past.commits() < epoch->commits_heard) {
    job.Breach(kEndingStands, "epoch ", past.epoch(), " ends with ", past.commits(),
               " commits, after a rank has heard of ", epoch->commits_heard);
  }
  if (past.commits() > 0 && !epoch->plan.heal_only()) job.aborts = 0;
  if (past.ending().kind() == v1::Ending::KIND_ABORTED) ++job.aborts;
  job.most_aborts = std::max(job.most_aborts, job.aborts);
}

}  // namespace lightship::sim
