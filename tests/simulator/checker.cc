#include "tests/simulator/checker.h"

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"

namespace lightship::sim {
namespace {

// A newcomer that dies just before it gets in leaves the quorum as it was, but not this often.
constexpr int kMostEqualQuorums = 6;

bool SameEnding(const v1::PastEpoch& past, uint64_t commits, const v1::Ending& ending) {
  return past.commits() == commits && past.ending().kind() == ending.kind();
}

uint64_t FinalStep(const History::Epoch& epoch) {
  return epoch.plan.step() + (epoch.plan.heal_only() ? 0 : epoch.ending->commits());
}

bool Same(const v1::Plan& a, const v1::Plan& b) {
  return a.SerializeAsString() == b.SerializeAsString();
}

// Whether the record starts the epoch that an earlier lighthouse prepared to follow `before`.
// One that plans the same afresh has first stored an ending, which drops the prepared change.
bool IsTakenUp(const History& job, const History::Epoch& before, const v1::JobRecord& record) {
  return before.prepared && record.term() > before.term && job.latest.has_prepared() &&
         before.prepared->secret() == record.secret() &&
         Same(before.prepared->plan(), record.plan());
}

// The members that do not contribute: the hot spares, the healers and those that roll.
uint32_t FirstHealer(const v1::Plan& plan) { return plan.holders() + plan.spares(); }
uint32_t FirstRolling(const v1::Plan& plan) { return plan.members() - plan.rolling(); }

bool Lists(const google::protobuf::RepeatedPtrField<std::string>& names, const v1::Member& member) {
  return std::ranges::count(names, member.replica()) > 0;
}

std::string NodeOf(const v1::Hello& hello) { return absl::AsciiStrToLower(hello.node()); }

// The member of `members` that consists of the same processes, or null.
template <typename Members>
const v1::Member* FindSame(const Members& members, const v1::Member& wanted) {
  for (const v1::Member& member : members) {
    if (std::ranges::equal(member.ranks(), wanted.ranks(), {}, &v1::Endpoint::incarnation,
                           &v1::Endpoint::incarnation)) {
      return &member;
    }
  }
  return nullptr;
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
  for (int index = static_cast<int>(FirstHealer(record.plan())); index < record.members_size();
       ++index) {
    const auto current = std::ranges::count_if(
        SessionsOf(sessions, record.members(index)),
        [&](const Session* rank) { return rank->position->SerializeAsString() == state; });
    if (current >= record.members(index).ranks_size()) return record.members(index).replica();
  }
  return std::nullopt;
}

// Finds a member that the others must wait for, although it could roll.
std::optional<std::string> FindNeedlessStall(const Sessions& sessions,
                                             const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  if (!plan.chunks() || plan.holders() < record.settings().min_replicas()) return std::nullopt;
  for (uint32_t index = FirstHealer(plan); index < FirstRolling(plan); ++index) {
    const v1::Member& member = record.members(static_cast<int>(index));
    const std::vector<const Session*> ranks = SessionsOf(sessions, member);
    const auto may_roll = [&](const Session* rank) {
      return rank->hello.rolling_heal() && (!rank->until || plan.step() + 1 < *rank->until);
    };
    const auto behind = [&](const Session* rank) {
      return !rank->caught_up || rank->position->lineage() != plan.lineage() ||
             rank->position->step() != plan.step();
    };
    if (std::cmp_equal(ranks.size(), member.ranks_size()) && std::ranges::all_of(ranks, may_roll) &&
        std::ranges::any_of(ranks, behind)) {
      return member.replica();
    }
  }
  return std::nullopt;
}

// Finds a hot spare or a rolling member of `before` that the next step goes without, although it is
// there, has done nothing wrong, and has room.
std::optional<std::string> FindLeftOut(const Sessions& sessions, const v1::JobRecord& record,
                                       const History::Epoch& before, uint32_t aborts,
                                       const std::set<std::string>& cordoned) {
  const v1::Plan& plan = record.plan();
  const v1::Cause::Kind cause = before.ending->ending().cause().kind();
  const bool blameless = cause == v1::Cause::KIND_MEMBERSHIP || cause == v1::Cause::KIND_LOST ||
                         (cause == v1::Cause::KIND_VETO && aborts == 1);
  // A new lighthouse has seen no link test of those that it finds between epochs.
  if (plan.heal_only() || !blameless || record.term() != before.ending_term) return std::nullopt;
  const uint32_t most = record.settings().max_replicas();
  for (const v1::Member& member : before.members) {
    const bool spare =
        member.index() >= before.plan.holders() && member.index() < FirstHealer(before.plan);
    if ((!spare && member.index() < FirstRolling(before.plan)) ||
        Lists(before.ending->dropped(), member) || before.at_fault.contains(member.replica()) ||
        FindSame(record.members(), member) != nullptr) {
      continue;
    }
    const auto entitled = [&](const Session* rank) {
      return rank->joining && !rank->drain && !rank->vetoed &&
             !cordoned.contains(NodeOf(rank->hello)) &&
             rank->position->lineage() == plan.lineage() && rank->position->step() == plan.step() &&
             (rank->hello.hot_spare() || most == 0 || plan.members() < most) &&
             !(spare && rank->position->damaged());
    };
    if (std::ranges::count_if(SessionsOf(sessions, member), entitled) == member.ranks_size()) {
      return member.replica();
    }
  }
  return std::nullopt;
}

// Whether those beyond max_replicas are all willing to be hot spares, as far as the sessions show.
bool OnlyHotSparesExceed(const Sessions& sessions, const v1::JobRecord& record) {
  const auto cold = std::ranges::count_if(record.members(), [&](const v1::Member& member) {
    return std::ranges::any_of(SessionsOf(sessions, member),
                               [](const Session* rank) { return !rank->hello.hot_spare(); });
  });
  const uint32_t most = record.settings().max_replicas();
  return most == 0 || std::cmp_less_equal(cold, most);
}

bool SizeIsRight(const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  const v1::Settings& settings = record.settings();
  const auto whole = [&](const v1::Member& member) {
    return std::cmp_equal(member.ranks_size(), settings.ranks_per_replica());
  };
  return plan.members() >= settings.min_replicas() &&
         (settings.max_replicas() == 0 || plan.holders() <= settings.max_replicas()) &&
         (plan.spares() == 0 || plan.holders() == settings.max_replicas()) &&
         (plan.rolling() == 0 || (plan.chunks() && !plan.heal_only())) &&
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

// Whether the ending lets the last member with the state drain, while one that is rolling stays.
bool StrandsRollingMember(const History::Epoch& epoch) {
  const v1::PastEpoch& past = *epoch.ending;
  // A new lighthouse lets a draining replica go at once if one of its ranks seems to be gone.
  if (past.commits() == 0 || epoch.ending_term != epoch.term) return false;
  const auto dropped = [&](const v1::Member& member) { return Lists(past.dropped(), member); };
  const auto stays = [&](const v1::Member& member) {
    return !dropped(member) && !Lists(past.ending().drained(), member);
  };
  const auto whole = std::span(epoch.members).first(FirstRolling(epoch.plan));
  const auto rolling = std::span(epoch.members).subspan(whole.size());
  return std::ranges::none_of(whole, stays) && !std::ranges::all_of(whole, dropped) &&
         past.ending().diverged().empty() && std::ranges::any_of(rolling, stays);
}

// Whether the processes have been a rolling member since the step before `step`, or in that one.
bool RolledLately(const History& job, const v1::Member& member, uint64_t step) {
  return std::ranges::any_of(job.epochs, [&](const auto& entry) {
    const History::Epoch& epoch = entry.second;
    if (!epoch.ending || FinalStep(epoch) != step) return false;
    const v1::Member* then = FindSame(epoch.members, member);
    return then != nullptr && then->index() >= FirstRolling(epoch.plan);
  });
}

// Whether the plan repeats an aborted step, and heals a member that it could do without.
bool HealsInRetry(const History& job, const History::Epoch& before, const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  const v1::Ending& ending = before.ending->ending();
  if ((ending.cause().kind() == v1::Cause::KIND_MEMBERSHIP && !ending.audit_again()) ||
      plan.lineage() != before.plan.lineage() ||
      plan.members() <= record.settings().min_replicas()) {
    return false;
  }
  const auto needless = [&](const v1::Member& member) {
    if (RolledLately(job, member, plan.step())) return false;
    if (!before.plan.chunks() || FindSame(before.members, member) == nullptr) return true;
    job.world.Reach(Path::kHealerStaysInRetry);
    return false;
  };
  return std::any_of(record.members().begin() + FirstHealer(plan), record.members().end(),
                     needless);
}

// Who is in the epoch, with which part and which share.
std::string DescribeQuorum(const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  std::string text = absl::StrCat(plan.holders(), " ", plan.spares(), " ", plan.rolling());
  for (const v1::Member& member : record.members()) {
    absl::StrAppend(&text, " ", member.ranks(0).address(), ":", member.batch_count());
  }
  return text;
}

void NoteParts(World& world, const History::Epoch& before, const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  if (before.ended_as_prepared && !Same(before.prepared->plan(), plan)) {
    world.Reach(Path::kPreparedStartDropped);
  }
  if (plan.spares() > 0 && !plan.chunks()) world.Reach(Path::kSpareBesideReleased);
  if (plan.lineage() != before.plan.lineage()) return;
  const bool benign = before.ending->ending().cause().kind() == v1::Cause::KIND_MEMBERSHIP;
  for (const v1::Member& was : std::span(before.members).subspan(before.plan.holders())) {
    const v1::Member* is = FindSame(record.members(), was);
    const bool dropped = Lists(before.ending->dropped(), was);
    if (was.index() < FirstHealer(before.plan) && is != nullptr && is->index() < plan.holders()) {
      world.Reach(Path::kSpareTakesOver);
    }
    if (was.index() < FirstRolling(before.plan)) continue;
    if (dropped) world.Reach(Path::kRollingMemberLost);
    if (is == nullptr && !dropped && plan.heal_only()) world.Reach(Path::kRollingSitsOut);
    if (is == nullptr || is->index() < FirstRolling(plan)) continue;
    if (!benign) world.Reach(Path::kRollingSurvivesAbort);
    if (record.term() > before.term) world.Reach(Path::kRollingSurvivesFailover);
    if (Lists(before.ending->dropped(), before.members[was.donor()])) {
      world.Reach(Path::kDonorLostWhileRolling);
    }
  }
}

void NotePaths(World& world, const History::Epoch& epoch) {
  const v1::Ending& ending = epoch.ending->ending();
  const v1::Cause::Kind cause = ending.cause().kind();
  if (ending.kind() == v1::Ending::KIND_UNKNOWN) world.Reach(Path::kEndingUnknown);
  if (cause == v1::Cause::KIND_STRAGGLER) world.Reach(Path::kStraggler);
  if (cause == v1::Cause::KIND_MISMATCH) world.Reach(Path::kMismatch);
  if (!ending.diverged().empty()) world.Reach(Path::kDiverged);
  if (epoch.prepared && ending.kind() == v1::Ending::KIND_CLEAN && epoch.ending_term > epoch.term) {
    world.Reach(Path::kPreparedEndingInherited);
  }
  if (ending.audit_again()) world.Reach(Path::kAuditAgain);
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

void Checker::OnDrainRequested(const v1::DrainResponse& response, Sessions& sessions) {
  for (const v1::Target& target : response.targets()) {
    asked_to_drain_.insert(target.incarnations().begin(), target.incarnations().end());
  }
  for (auto& [id, session] : sessions) {
    session.drain |= asked_to_drain_.contains(session.hello.endpoint().incarnation());
  }
}

void Checker::OnCordonRequested(const v1::SetCordonRequest& request) {
  (request.cordoned() ? cordoned_ : uncordoned_).insert(absl::AsciiStrToLower(request.node()));
}

Session Checker::OnHello(const v1::Hello& hello, uint64_t term) const {
  const v1::Orders& orders = leader_.orders();
  const bool leads = term == leader_.term();
  const uint64_t incarnation = hello.endpoint().incarnation();
  if (leads && std::ranges::count(orders.drains(), incarnation) > 0) {
    world_.Reach(Path::kStoredDrainFound);
  }
  return {.hello = hello,
          .drain = asked_to_drain_.contains(incarnation),
          .cordoned = leads && !wiped_ && std::ranges::count(orders.cordons(), NodeOf(hello)) > 0};
}

// Only a member of the epoch before, or a replica that has trained, may be on a cordoned node.
void Checker::CheckCordons(History& job, const v1::JobRecord& record, const History::Epoch& before,
                           const Sessions& sessions) {
  const auto barred = [&](const Session& rank) {
    return rank.cordoned && !uncordoned_.contains(NodeOf(rank.hello)) && rank.joining &&
           rank.position->lineage() == 0;
  };
  for (const auto& [id, session] : sessions) {
    if (barred(session)) world_.Reach(Path::kKeptOutByCordon);
  }
  for (const v1::Member& member : record.members()) {
    if (FindSame(before.members, member) != nullptr) continue;
    for (const Session* rank : SessionsOf(sessions, member)) {
      if (!barred(*rank)) continue;
      job.Breach(kCordonHolds, "epoch ", record.plan().epoch(), " takes in ", member.replica());
    }
  }
}

void Checker::OnReport(Session& session, const v1::Report& report) {
  session.position = report.position();
  session.drain |= report.drain();
  session.joining = report.has_join();
  session.history = report.history();
  session.vetoed = report.join().refusal() == v1::Cause::KIND_VETO;
  session.caught_up = report.caught_up();
  session.until = report.has_until() ? std::optional(report.until()) : std::nullopt;
  History& job = history(session.hello.job());
  job.finished_whole |= report.finished() && !report.position().damaged();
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

void Checker::OnAnnounced(Session& session, const v1::LighthouseMessage& message,
                          const Sessions& sessions) {
  if (message.has_pulse()) return;
  History& job = history(session.hello.job());
  if (message.has_welcome()) {
    session.term = message.welcome().term();
    session.birth = message.welcome().birth();
    const v1::Hello& hello = session.hello;
    welcomed_[{hello.job(), hello.replica(), hello.rank(), session.birth}] = hello.endpoint();
    if (std::ranges::none_of(job.terms,
                             [&](auto& claim) { return claim.second >= session.term; })) {
      job.Breach(kStoredFirst, "term ", session.term, " welcomes a rank before it has the record");
    }
  } else if (message.has_quorum()) {
    const v1::Plan& plan = message.quorum().plan();
    CheckStart(job, session, plan, sessions);
    const History::Epoch* epoch = job.Find(plan.history(), plan.epoch());
    if (message.quorum().secret().empty() && epoch != nullptr && !epoch->ending) {
      job.Breach(kWellFormed, "epoch ", plan.epoch(), " is announced with no secret while it runs");
    }
  } else if (message.has_verdict()) {
    CheckVerdict(job, session, message.verdict());
  } else if (message.dismissal().kind() == v1::Dismissal::KIND_FINISHED) {
    if (session.joining && !job.finish) job.Breach(kStoredFirst, "the job's finish");
  } else if (absl::StrContains(message.redirect().reason(), "term is behind")) {
    world_.Reach(Path::kTermBehind);
  }
}

// A start that is not in the store must be one that this lighthouse has prepared there.
void Checker::CheckStart(History& job, const Session& session, const v1::Plan& plan,
                         const Sessions& sessions) {
  if (const History::Epoch* known = job.Find(plan.history(), plan.epoch())) {
    if (!Same(known->plan, plan))
      job.Breach(kEpochsGrow, "two epochs have the number ", plan.epoch());
    return;
  }
  const auto before = std::ranges::find_if(job.epochs, [&](const auto& entry) {
    const History::Epoch& epoch = entry.second;
    return epoch.ended_as_prepared && epoch.term == session.term &&
           Same(epoch.prepared->plan(), plan);
  });
  if (before == job.epochs.end())
    return job.Breach(kStoredFirst, "the start of epoch ", plan.epoch());
  world_.Reach(Path::kStartedAsPrepared);
  v1::JobRecord record = job.latest;
  record.set_term(session.term);
  *record.mutable_plan() = plan;
  *record.mutable_members() = before->second.prepared->members();
  OnPlanned(job, record, sessions);
  OnStarted(job, record);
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
  // The lighthouse that has stored a change as prepared may announce it with no further write.
  History::Epoch* own = job.Find(session.history, verdict.epoch());
  if (own != nullptr && own->prepared && own->term == session.term &&
      own->prepared->commits() == verdict.commits() && kind == v1::Ending::KIND_CLEAN &&
      verdict.ending().drained().empty()) {
    own->ended_as_prepared |= !own->ending || own->ending_term > own->term;
    if (own->ending && own->ending->ending().kind() == v1::Ending::KIND_UNKNOWN) return;
    v1::PastEpoch past;
    past.set_epoch(verdict.epoch());
    past.set_commits(verdict.commits());
    *past.mutable_ending() = verdict.ending();
    return OnEnded(job, session.history, session.term, past);
  }
  const bool stored = std::ranges::any_of(job.terms, [&](const auto& claim) {
    const History::Epoch* epoch = job.Find(claim.first, verdict.epoch());
    return epoch != nullptr && epoch->ending &&
           SameEnding(*epoch->ending, verdict.commits(), verdict.ending());
  });
  if (!stored) job.Breach(kStoredFirst, "the ending of epoch ", verdict.epoch());
}

void Checker::OnEvent(const protocol::Event& event) {
  using Kind = protocol::Event::Kind;
  if (event.kind != Kind::kLost && event.kind != Kind::kHeldBack) return;
  for (auto& [key, epoch] : history(event.job.job).epochs) {
    if (key.second == event.epoch) epoch.at_fault.insert(event.replica);
  }
}

bool Checker::EndedAsPrepared(const protocol::Event& event) {
  History& job = history(event.job.job);
  const History::Epoch* epoch = job.Find(job.latest.history(), event.epoch);
  return epoch != nullptr && epoch->ended_as_prepared;
}

absl::StatusOr<v1::JobRecord> Checker::Decode(const std::string& value) const {
  absl::StatusOr<v1::JobRecord> record = protocol::DecodeJobRecord(value);
  if (!record.ok()) return record;
  const auto look_up = [&](google::protobuf::RepeatedPtrField<v1::Member>& members) {
    for (v1::Member& member : members) {
      uint32_t rank = 0;
      for (v1::Endpoint& endpoint : *member.mutable_ranks()) {
        const uint64_t birth = endpoint.birth();
        if (endpoint.incarnation() == 0 && birth != 0) {
          endpoint = welcomed_.at({record->job(), member.replica(), rank, birth});
          endpoint.set_birth(birth);
          if (birth >> 32 < record->term()) world_.Reach(Path::kKnownByBirth);
        }
        ++rank;
      }
    }
  };
  look_up(*record->mutable_members());
  if (record->has_prepared()) look_up(*record->mutable_prepared()->mutable_members());
  return record;
}

void Checker::OnWriteBegun(const std::string& value, const Sessions& sessions) {
  const auto record = Decode(value);
  if (!record.ok()) return world_.Violate(kWellFormed, record.status().ToString());
  if (record->settings().encrypt() && !(record->secret() + record->prepared().secret()).empty()) {
    world_.Violate(kSecretKept, absl::StrCat("epoch ", record->plan().epoch()));
  }
  OnPlanned(history(record->job()), *record, sessions);
}

void Checker::OnPlanned(History& job, const v1::JobRecord& record, const Sessions& sessions) {
  const v1::Plan& plan = record.plan();
  // Only the first try counts, since a holder may turn up while the write is being repeated.
  if (!proposed_.emplace(&job, record.term(), plan.epoch()).second) return;
  const History::Epoch* before = job.Find(plan.history(), job.latest.plan().epoch());
  if (before == nullptr || !before->ending || plan.epoch() <= before->plan.epoch() ||
      record.term() != job.latest.term()) {
    return;
  }
  if (IsTakenUp(job, *before, record)) return;
  CheckCordons(job, record, *before, sessions);
  if (const auto healed = FindNeedlessHeal(sessions, record)) {
    job.Breach(kNoNeedlessHeal, "epoch ", plan.epoch(), " heals ", *healed);
  }
  const std::vector<const Session*> source = SessionsOf(sessions, record.members(0));
  if (plan.heal_only() && plan.holders() == 1 && std::ranges::any_of(source, &Session::drain)) {
    handovers_.emplace(plan.history(), plan.epoch());
  } else if (!OnlyHotSparesExceed(sessions, record)) {
    job.Breach(kQuorumSize, "epoch ", plan.epoch(), " has a spare that is not hot");
  } else if (plan.lineage() == before->plan.lineage()) {
    if (const auto healed = FindNeedlessStall(sessions, record)) {
      job.Breach(kJoinStallsNobody, "epoch ", plan.epoch(), " waits for the heal of ", *healed);
    }
    if (const auto absent = FindLeftOut(sessions, record, *before, job.aborts, cordoned_)) {
      job.Breach(kNoMissedUpdate, "epoch ", plan.epoch(), " goes without ", *absent);
    }
  }
  // State from before a wipe may overrule a lineage that has not come as far.
  const bool outrun =
      plan.step() > FinalStep(*before) && !source.empty() && source[0]->history != plan.history();
  if (plan.lineage() == before->plan.lineage() || job.latest.finished() || outrun ||
      before->ending->ending().kind() == v1::Ending::KIND_UNKNOWN) {
    return;
  }
  if (const auto holder = FindHolder(sessions, record, *before)) {
    job.Breach(kHolderKeepsLineage, "epoch ", plan.epoch(), " passes over ", *holder);
  }
}

void Checker::OnStored(const std::string& key, const std::string& value) {
  if (key == protocol::kLeaderKey) {
    OnLeaderStored(protocol::DecodeLeaderRecord(value).value());
  } else if (auto record = Decode(value); record.ok()) {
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
  for (const std::string& node : leader_.orders().cordons()) {
    if (wiped_ || uncordoned_.contains(node)) continue;
    if (std::ranges::count(leader.orders().cordons(), node) > 0) continue;
    world_.Violate(kOrdersLast, absl::StrCat(leader.address(), " forgets the cordon on ", node));
  }
  for (const uint64_t drain : leader_.orders().drains()) {
    if (wiped_ || std::ranges::count(leader.orders().drains(), drain) > 0) continue;
    world_.Violate(kOrdersLast, leader.address() + " forgets a drain");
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
  // A record that ends its epoch is later than one that runs it.
  const auto age = [](const v1::JobRecord& of) {
    const bool ended = !of.past().empty() && of.past().rbegin()->epoch() == of.plan().epoch();
    return std::pair(of.plan().epoch(), ended);
  };
  if (record.history() == job.latest.history() && age(record) < age(job.latest)) {
    // A delayed write that expects no record can land after another wipe.
    job.forked = job.forked || store_is_empty;
    job.Breach(kEpochsGrow, "epoch ", record.plan().epoch(), " is stored over a later record");
  }
  // A lighthouse that takes up a prepared change stores an ending and a start in one write.
  for (const v1::PastEpoch& past : record.past()) {
    if (past.epoch() < record.plan().epoch()) OnEnded(job, record.history(), record.term(), past);
  }
  if (record.has_plan()) OnStarted(job, record);
  for (const v1::PastEpoch& past : record.past()) {
    if (past.epoch() == record.plan().epoch()) OnEnded(job, record.history(), record.term(), past);
  }
  if (record.has_prepared()) {
    job.Find(record.history(), record.plan().epoch())->prepared = record.prepared();
  }
  if (record.finished() && !job.finished_whole) job.Breach(kPartialIsNoHolder, "the job's finish");
  if (record.finished() && !job.finish) job.finish = record.closure();
  if (record.closure().dismissal().kind() == v1::Dismissal::KIND_ERROR) {
    world_.Reach(Path::kJobFailed);
  }
  job.latest = std::move(record);
}

void Checker::OnStarted(History& job, const v1::JobRecord& record) {
  const v1::Plan& plan = record.plan();
  // After a wipe, two lighthouses may each write a record of their own.
  const History::Epoch* before = job.Find(plan.history(), job.latest.plan().epoch());
  const bool taken_up = before != nullptr && IsTakenUp(job, *before, record);
  if (taken_up) {
    const bool in_doubt = std::ranges::any_of(record.past(), [&](const v1::PastEpoch& past) {
      return past.epoch() == before->plan.epoch() &&
             past.ending().kind() == v1::Ending::KIND_UNKNOWN;
    });
    world_.Reach(in_doubt ? Path::kPreparedChangeInDoubt : Path::kPreparedChangeTakenUp);
  }
  if (const History::Epoch* known = job.Find(plan.history(), plan.epoch())) {
    if (!Same(known->plan, plan))
      job.Breach(kEpochsGrow, "two epochs have the number ", plan.epoch());
    return;
  }
  const bool handover = handovers_.contains({plan.history(), plan.epoch()});
  if (handover) world_.Reach(Path::kStateHandedOver);
  if (!SizeIsRight(record) && !handover) job.Breach(kQuorumSize, plan.ShortDebugString());
  if (job.finish && !record.run_id().empty() && !job.wiped) {
    job.Breach(kEndingStands, "epoch ", plan.epoch(), " starts after the run has finished");
  }
  if (before != nullptr && job.latest.history() == plan.history() && !taken_up) {
    // A prepared ending needs no write, and nobody may have been left to hear it.
    const bool unheard = before->prepared && before->term == record.term();
    if (!before->ending) {
      if (!unheard)
        job.Breach(kStoredFirst, "epoch ", plan.epoch(), " starts before the last has ended");
    } else if (before->plan.lineage() == plan.lineage() && FinalStep(*before) != plan.step()) {
      job.Breach(kEqualState, "epoch ", plan.epoch(), " does not start where the last ended");
    } else if (HealsInRetry(job, *before, record) && !handover) {
      job.Breach(kQuorumSize, "epoch ", plan.epoch(), " takes a newcomer into a retry");
    } else if (FinalStep(*before) > plan.step() && !job.latest.finished() &&
               plan.rollback().empty()) {
      job.Breach(kHolderKeepsLineage, "epoch ", plan.epoch(), " rolls back in silence");
    }
    if (before->ending) NoteParts(world_, *before, record);
  }
  for (const v1::Member& member : record.members()) {
    if (job.members.insert(member.ranks(0).incarnation()).second) job.quorums.clear();
  }
  if (++job.quorums[DescribeQuorum(record)] > kMostEqualQuorums) {
    job.Breach(kNoIdleEpochs, "epoch ", plan.epoch(), " is like many before it");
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
      .term = taken_up ? before->term : record.term(),
      .taken_up = taken_up};
}

void Checker::OnEnded(History& job, uint64_t history, uint64_t term, const v1::PastEpoch& past) {
  History::Epoch* epoch = job.Find(history, past.epoch());
  if (epoch == nullptr) return job.Breach(kStoredFirst, "epoch ", past.epoch(), " never started");
  if (term > epoch->term && !past.dropped().empty()) epoch->commit_without_votes = past.commits();
  // A lighthouse that has heard from nobody cannot know whether a prepared ending was announced.
  if (epoch->ended_as_prepared && past.ending().kind() == v1::Ending::KIND_UNKNOWN) {
    job.any_unknown = true;
    return;
  }
  if (epoch->ending) {
    if (!SameEnding(*epoch->ending, past.commits(), past.ending())) {
      job.Breach(kEndingStands, "epoch ", past.epoch(), " is given a second ending");
    }
    return;
  }
  epoch->ending = past;
  epoch->ending_term = term;
  NotePaths(world_, *epoch);
  const bool secret_lost = absl::StrContains(past.ending().cause().text(), "secret");
  if (secret_lost) world_.Reach(Path::kSecretLost);
  if (secret_lost && term == epoch->term && !job.wiped) {
    job.Breach(kNoIdleEpochs, "epoch ", past.epoch(), " loses its secret with no failover");
  }
  if (SendsLastHolderAway(*epoch)) job.Breach(kLastHolderStays, "epoch ", past.epoch());
  if (StrandsRollingMember(*epoch)) {
    job.Breach(kLastHolderStays, "epoch ", past.epoch(), " leaves only a rolling member");
  }
  if (past.ending().cause().kind() != v1::Cause::KIND_MEMBERSHIP || secret_lost)
    job.quorums.clear();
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
