#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "lib/protocol/lighthouse/audit.h"
#include "lib/protocol/lighthouse/ballot.h"
#include "lib/protocol/lighthouse/diagnosis.h"
#include "lib/protocol/lighthouse/forming.h"
#include "lib/protocol/lighthouse/lighthouse.h"
#include "lib/protocol/lighthouse/roster.h"
#include "lib/protocol/lighthouse/stored_key.h"
#include "lightship/v1/operator.pb.h"

namespace lightship::protocol {

class Job;

// What the jobs of one lighthouse share.
struct LeaderContext {
  // Births are ordered across lighthouses, because terms are.
  uint64_t next_birth() const { return (term << 32) + births + 1; }

  void Hangup(SessionId session);
  // Each sends a last message, and hangs up.
  void Dismiss(SessionId session, const v1::Dismissal& dismissal);
  void Redirect(SessionId session, v1::Redirect redirect);

  LighthouseConfig config;
  Effects effects;
  Time now;  // Of the awake clock.
  uint64_t term = 0;
  uint64_t leader = 0;
  uint64_t births = 0;
  bool store_healthy = true;
  std::unordered_map<SessionId, Job*> sessions;
};

using Targets = google::protobuf::RepeatedPtrField<v1::Target>;

// One job under one term. It is loading its record, running an epoch or forming a quorum.
//
// Its parts: job.cc keeps the record, job_sessions.cc admits and answers ranks, job_running.cc
// decides commits, job_watch.cc finds ranks that are stuck, job_forming.cc starts epochs,
// job_operator.cc drains and evicts, and job_status.cc tells onlookers how it stands.
class Job {
 public:
  Job(JobId id, LeaderContext& reign);

  void OnHello(SessionId session, v1::Hello hello);
  void OnReport(SessionId session, v1::Report incoming);
  void OnClose(SessionId session, bool rank_gone);
  void OnStoreReply(const StoreReply& reply);
  // The lighthouse stood still for this long.
  void OnPause(Duration length);
  void Tick();

  // For an operator. Each adds the live replicas that match to `targets`.
  void Drain(const v1::Selector& selector, Targets& targets);
  void Evict(const v1::Selector& selector, Targets& targets);

  // Closes all its sessions, before it is destroyed.
  void HangUpAll();

  // It has no more to do, and can be loaded again when a rank comes.
  bool expired() const;
  // Unless 0, the record has this later term, and the job must be given up.
  uint64_t outranked_by() const { return outranked_by_; }
  const StoredKey& key() const { return key_; }
  const JobId& id() const { return id_; }
  bool loaded() const { return loaded_; }

  JobStatus Status() const;

 private:
  using Seat = Roster::Seat;

  // The record.
  void OnFound(const Versioned& found);
  void Claim(v1::JobRecord record);
  void OnLoaded();
  void OnStoreFailed();
  void Write();
  // Writes, and says nothing more of the job until that is done.
  void Store();
  void OnStored();
  void AnswerSome();

  // Sessions.
  void Admit(SessionId session, v1::Hello hello);
  bool AgreeOnSettings(SessionId session, const v1::Hello& hello);
  void Refuse(SessionId session, const v1::Hello& hello, const absl::Status& why);
  void SendAway(Replica& replica, const v1::Dismissal& dismissal);
  void Drop(const Seat& seat, const std::string& how);
  void Lose(Replica& replica, const std::string& why);
  void NoteProgress(RankState& rank, const v1::Report& report);
  void UpdateReady(Replica& replica);
  void CheckRanks();
  void DismissLeavers();
  std::vector<Replica*> Pick(const v1::Selector& selector, Targets& targets);

  // Telling ranks what they need to know.
  void Answer(const Seat& seat);
  std::optional<v1::Verdict> VerdictFor(const v1::Report& report) const;
  v1::Verdict CurrentVerdict() const;
  std::optional<v1::Quorum> QuorumFor(const Seat& seat) const;
  const v1::PastEpoch* UnclaimedEpoch(const Seat& seat, const v1::Member** member) const;
  bool HasEpochToRun(const Seat& seat) const;
  std::string StallReason() const;
  std::string WaitingFor(const Replica& replica) const;
  void SendToMembers(v1::LighthouseMessage message);
  void Cancel(const RankState& rank, bool replica_group, const v1::Cause& cause);
  Event MakeEvent(Event::Kind kind, std::string replica, std::string text) const;
  void Emit(Event::Kind kind, std::string replica, std::string text);
  void EmitOnceStored(Event::Kind kind, std::string replica, std::string text);

  // Running.
  void Review(bool on_tick = false);
  void Count(const Seat& seat);
  void Decide();
  void Recover();
  void Commit();
  void AnnounceCommit();
  bool WantsChange() const;
  bool HasNewcomer() const;
  bool HasRoom() const;
  void ProbeStore();
  void ForgiveAborts();
  void HoldBack(Replica& replica);
  void AbortForRefusal(const Ballot::Refusal& refusal);
  void AbortForAudit(const AuditResult& audit);
  void Abort(const v1::Cause& cause, v1::PastEpoch past = {});
  void End(v1::Ending::Kind kind, uint64_t commits, const v1::Cause& cause, v1::PastEpoch past);
  void GrantDrains(v1::PastEpoch& past);

  // Watching.
  void CheckLanes();
  std::optional<v1::Cause> FindLaneFault(uint32_t lane) const;
  void CheckReplicaGroup(Replica& replica);
  void CheckStragglers();
  void DropLateSurvivors();
  bool Overdue(const RankState& rank) const;

  // Forming.
  void Form();
  bool AwaitSurvivors();
  const Replica* ChooseSource(const std::vector<const Replica*>& candidates);
  bool Gathering(const std::vector<const Replica*>& candidates) const;
  const Replica* ConnectedHolder() const;
  void Start(const Selection& selection, uint64_t lineage);
  std::string DescribeRollback(const Selection& selection, const v1::Plan& plan) const;
  void RetirePastEpoch();
  std::string DescribeDivergence() const;
  absl::Status FatalError(const v1::PastEpoch& past) const;
  void Fail(const absl::Status& why);
  void Finish();
  void Wait(std::string reason);

  // For onlookers.
  void NoteHealsBegin();
  void NoteHealProgress(const Seat& seat);
  void NoteLateness();
  Event HealEvent(const v1::Member& member) const;
  Event CommitEvent(uint64_t commits);
  ReplicaStatus Describe(const Replica& replica) const;
  std::string Diagnose() const;
  std::string DiagnoseForming() const;
  std::string DiagnoseRunning() const;

  bool running() const { return ballot_.has_value(); }
  // The latest epoch's ending, or null.
  const v1::PastEpoch* ended() const;
  uint64_t step() const;
  // The rank or replica was part of a run that has finished or failed.
  bool closed(const RankState& rank) const;
  bool eligible(const Replica& replica) const;
  // It has been dead for long enough that its last bytes have arrived.
  bool gone(const RankState& rank) const;
  Duration heartbeat_timeout() const;
  Duration straggler_timeout() const;
  Duration restart_grace() const;

  JobId id_;
  LeaderContext& reign_;
  StoredKey key_;
  Time last_seen_;  // Of any rank.
  v1::JobRecord record_;
  bool loaded_ = false;
  bool storing_ = false;
  bool store_failed_ = false;
  uint64_t outranked_by_ = 0;
  std::map<SessionId, v1::Hello> early_hellos_;
  std::vector<Event> events_once_stored_;
  // The first replica that has yet to hear what was stored.
  std::optional<std::string> answer_from_;

  Roster roster_;
  uint64_t highest_epoch_ = 0;
  Time loaded_at_;
  Time unblocked_at_;  // Ranks that waited before this did so for the lighthouse.
  Time last_alive_;    // Of a rank that could still train.
  Time last_arrival_;
  Time lenient_until_ = Time::min();
  Time excused_at_ = Time::min();
  Time next_tick_ = Time::min();
  Time next_check_ = Time::min();

  // By index in the latest epoch. Null once other processes have taken the name.
  std::vector<Replica*> members_;
  // The members that are out of it, and why.
  std::map<uint32_t, std::string> lost_;
  std::optional<Ballot> ballot_;
  bool inherited_ = false;
  bool recovering_ = false;
  Time whole_reported_at_ = kNever;
  bool probed_ = false;
  bool finishing_ = false;
  std::vector<v1::Metric> metrics_;
  uint64_t metrics_round_ = 0;  // They are for the verdict with this many commits.

  uint32_t aborts_in_a_row_ = 0;
  Time retry_at_ = Time::min();
  Time no_holder_since_ = kNever;
  std::string waiting_for_;
  Time report_wait_at_ = kNever;

  // For onlookers.
  bool from_earlier_term_ = false;
  Time committed_at_;
  std::string last_abort_;
};

}  // namespace lightship::protocol
