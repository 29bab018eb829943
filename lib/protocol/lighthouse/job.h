#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "lib/protocol/lighthouse/choices.h"
#include "lib/protocol/lighthouse/gathering.h"
#include "lib/protocol/lighthouse/job_stats.h"
#include "lib/protocol/lighthouse/job_view.h"
#include "lib/protocol/lighthouse/watchdog.h"
#include "lightship/v1/operator.pb.h"

namespace lightship::protocol {

using Targets = google::protobuf::RepeatedPtrField<v1::Target>;

// One job under one term. It hands each input to the part that owns the state concerned, and
// carries out what the parts decide: it moves between phases, sends messages and emits events.
class Job {
 public:
  // Starts to load the job's record. `leader` must outlive this.
  Job(JobId id, LeaderContext& leader);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // `hello` must have been validated.
  void OnHello(SessionId session, v1::Hello hello);
  void OnReport(std::span<const SessionId> sessions, v1::Report report);
  void OnClose(SessionId session, bool rank_gone);
  // Returns a term if a later leader has claimed the record. The job must then be given up.
  std::optional<uint64_t> OnStoreReply(const StoreReply& reply);
  // The lighthouse stood still for this long.
  void OnPause(Duration length);
  void Tick();

  // An operator's requests. Each adds the live replicas that match to `targets`.
  void Drain(const v1::Selector& selector, Targets& targets);
  void Evict(const v1::Selector& selector, Targets& targets);
  // Does no more than that.
  void List(const v1::Selector& selector, Targets& targets);
  // Adds the nodes of the live ranks to `nodes`, until that has `most`.
  void ListNodes(std::set<std::string>& nodes, size_t most) const;

  void Revise(const v1::Event& event) { log_.Revise(event); }

  // Closes all the job's sessions, before it is destroyed.
  void HangUpAll();

  const JobId& id() const { return log_.id(); }
  bool loaded() const { return !std::holds_alternative<Loading>(phase_); }
  // The job is loaded, or the store's failure to give its record is worth showing.
  bool has_status() const { return loaded() || log_.failing(); }
  bool finished() const { return log_.finished(); }
  bool awaits_store() const { return log_.awaits_reply(); }
  // The job has no more to do, and can be loaded again when a rank comes.
  bool expired() const;

  JobStatus Status() const;

 private:
  // The record is being read and claimed. The ranks that have come wait for that.
  struct Loading {
    std::map<SessionId, v1::Hello> hellos;
    Membership nobody;
  };
  struct Running {
    Epoch epoch;
    bool store_probed = false;
    uint64_t prepare_from = 0;  // The first round in which no change has been considered yet.
    bool outrun = false;        // A replica has come with later state, from before a wipe.
  };
  // The latest epoch has ended, or there has been none.
  struct Forming {
    Membership members;
    Gathering gathering;
    bool surveying = false;  // It waits for the running survey.
  };

  // The store's replies.
  void OnLoaded();
  void OnStored();
  void OnStoreFailed(bool first);

  // Ranks that come and go.
  void Admit(SessionId session, v1::Hello hello);
  bool AgreeOnSettings(SessionId session, const v1::Hello& hello);
  void Refuse(SessionId session, const v1::Hello& hello, const absl::Status& why);
  void Drop(RankRef rank, Membership::Loss::Kind kind, const std::string& how);
  void Lose(Replica& replica, Membership::Loss loss);
  void SendAway(Replica& replica, const std::string& why, const v1::Dismissal& dismissal);
  bool OnFinish(RankRef rank);
  void GrantDrains(v1::PastEpoch& ending);
  void DismissLeavers();
  void Expel(Replica& replica, const absl::Status& why);
  std::vector<Replica*> Pick(const v1::Selector& selector, Targets& targets);
  void WarnOfLoss(const std::vector<Replica*>& leavers, bool drained, Targets& targets) const;

  // Decisions, and the changes of phase that follow from them.
  void Review(bool on_tick = false);
  void TakeReport(const RanksRef& from, const std::shared_ptr<const v1::Report>& report,
                  uint32_t first_place);
  void Count(Epoch& epoch, const RanksRef& from);
  void LearnMetrics(const v1::Report& report);
  void Decide();
  void Commit(Running& running, Epoch::Commit commit);
  bool WantsNewPlan() const;
  bool ChangeIsDue(const Running& running) const;
  void PrepareNewPlan();
  void PrepareChange(Running& running);
  void TakeUpPreparedChange(v1::Ending::Kind kind);
  void StartSurvey(const std::vector<LinkSurvey::Entrant>& entrants);
  void SendSomeLinkTests();
  bool FinishSurvey();
  void OnAuditRequest(RankRef rank);
  void FinishAudit();
  void Apply(Findings findings);
  void End(EpochEnd end);
  void Form(Forming& forming);
  bool Start(const Gathering::Start& start);
  void Close(const absl::Status& outcome);
  void Store();
  void RefreshRecord();

  // Output.
  size_t Answer(const RanksRef& to);  // Returns the number of messages.
  void AnswerAll(Replica& replica);
  void AnswerSome();
  void AnnounceHolds();
  void AnnounceVerdict();
  void AnnounceCommit();
  void Emit(Event::Kind kind, std::string replica, std::string text);
  void EmitOnceStored(Event::Kind kind, std::string replica, std::string text);

  JobView view() const;
  const v1::JobRecord& record() const { return log_.record(); }
  // Not while the job is loading.
  Membership& members();

  LeaderContext& leader_;
  JobLog log_;
  Roster roster_;
  Admission admission_;
  JobStats stats_;
  std::variant<Loading, Running, Forming> phase_;
  std::optional<LinkSurvey> survey_;
  std::optional<StepAudit> audit_;
  Choices choices_;

  CommitMetrics metrics_;  // See JobView for this and the next three.
  Time unblocked_at_;
  Time all_known_at_ = Time::min();
  bool finishing_ = false;
  // The first replica that has yet to be told what was stored.
  std::optional<std::string> answer_from_;
  // The first that has yet to be asked for its part in the running survey.
  std::optional<std::string> test_from_;
  bool mostly_quiet_ = false;  // Of the members, at the last tick.
  Time last_hello_;
  Time lenient_until_ = Time::min();  // Until then, a closed stream does not mean a dead rank.
  Time next_tick_ = Time::min();
  Time next_check_ = Time::min();
};

}  // namespace lightship::protocol
