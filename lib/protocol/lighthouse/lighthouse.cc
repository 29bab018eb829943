#include "lib/protocol/lighthouse/lighthouse.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/protocol/common/awake_clock.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/common/validate.h"
#include "lib/protocol/lighthouse/election.h"
#include "lib/protocol/lighthouse/job.h"
#include "lightship/v1/status.pb.h"

namespace lightship::protocol {
namespace {
constexpr int kTicksInLongestGap = 3;
// The waits below are counted in leases, but in none longer than this. A lease is long for the sake
// of a slow store, and ranks have no more time because of it.
constexpr Duration kLongestPace = std::chrono::seconds(2);
// Each warning of a lapsed lease makes every client probe every address, so the gaps between
// warnings grow, up to this many leases.
constexpr int kMostLeasesBetweenWarnings = 4;
// A rank that leaves may have found a later leader, which gives the rest only heartbeat_timeout to
// follow. So they are then warned this many times within a lease.
constexpr int kWarningsAfterDeparture = 4;
// A new term makes the ranks of all jobs reconnect, so one rank must not be able to force one new
// term after another.
constexpr int kLeasesBetweenClaimedTerms = 2;
// A standby needs a read and a write to take over, unless it is being stopped too.
constexpr Duration kLongestWaitForSuccessor = std::chrono::seconds(3);
// A Service or a load balancer goes on sending clients to a lighthouse that is stopping.
constexpr Duration kTimeToRedirect = std::chrono::seconds(2);
// An answer that matches no replica names this many nodes, to show what their names are like.
constexpr size_t kNodesNamed = 5;
}  // namespace

class Lighthouse::Impl {
 public:
  Impl(LighthouseConfig config, Time now)
      : leader_{.config = std::move(config), .now = now},
        clock_(now, kTicksInLongestGap * leader_.config.tick),
        election_(leader_.config, leader_.effects) {
    leader_.leader = election_.id();
    election_.Tick(now);
  }

  void Advance(Time now) {
    ForgetHangups();
    const Duration gap = clock_.Advance(now);
    leader_.now = clock_.now();
    leader_.store_healthy = election_.store_healthy(leader_.now);
    if (gap <= kTicksInLongestGap * leader_.config.tick) return;
    for (const auto& [key, job] : jobs_) job->OnPause(gap);
  }

  void OnHello(SessionId session, const v1::Hello& hello) {
    if (sessions_.contains(session)) return;
    if (const absl::Status valid = Validate(hello); !valid.ok()) return Refuse(session, valid);
    if (hello.scout()) return AnswerProbe(session, hello.term());
    if (leader_.term == 0) return leader_.Redirect(session, NotLeader());
    // Only the leader judges, since a standby may be of another release.
    if (const absl::Status able = CheckCapabilities(hello.capabilities(), OwnCapabilities());
        !able.ok()) {
      // A rank that has been in a job may hold its only state, so it is told to keep trying.
      if (hello.endpoint().birth() == 0) return Refuse(session, able);
      return leader_.Redirect(session, TryAgain(std::string(able.message())));
    }
    // No real term gets this high, and moving above it would leave no terms for later leaders.
    if (hello.term() > std::max(leader_.term, kMaxTerm / 2)) {
      return Refuse(session, absl::InvalidArgumentError("bad term"));
    }
    if (hello.term() > leader_.term ||
        (hello.term() == leader_.term && hello.leader() != leader_.leader)) {
      v1::Redirect behind = TryAgain("this lighthouse's term is behind");
      if (leader_.now >= next_claimed_term_) {
        next_claimed_term_ = leader_.now + kLeasesBetweenClaimedTerms * pace();
        election_.Exceed(hello.term());
        behind.set_not_leader(true);
      }
      return leader_.Redirect(session, std::move(behind));
    }
    Job* job = FindOrLoad(session, {hello.job(), hello.run_id()});
    if (job == nullptr) return;
    sessions_.emplace(session, job);
    job->OnHello(session, hello);
  }

  // A sidecar merges the reports of one replica, so the first session gives the job.
  void OnReport(std::span<const SessionId> sessions, v1::Report report) {
    for (const SessionId session : sessions) {
      const auto found = sessions_.find(session);
      if (found != sessions_.end()) return found->second->OnReport(sessions, std::move(report));
    }
  }

  void OnClose(SessionId session, bool rank_gone) {
    auto closed = sessions_.extract(session);
    if (!closed) return;
    if (election_.lapsed(leader_.now)) warn_often_until_ = leader_.now + pace();
    closed.mapped()->OnClose(session, rank_gone);
  }

  void OnStoreReply(const std::string& key, const StoreReply& reply) {
    if (key == kLeaderKey) {
      election_.OnStoreReply(reply, leader_.now);
      return FollowElection();
    }
    const auto found = jobs_.find(key);
    if (orphaned_keys_.erase(key) > 0 || found == jobs_.end()) return;
    if (const std::optional<uint64_t> later_term = found->second->OnStoreReply(reply)) {
      election_.Exceed(*later_term);
      Unload(found);
    }
  }

  void Tick() {
    if (leader_.orders.ForgetOldDrains(leader_.now)) StoreOrders();
    election_.Tick(leader_.now);
    WarnOfLapse();
    for (auto job = jobs_.begin(); job != jobs_.end();) {
      job->second->Tick();
      job = job->second->expired() ? Unload(job) : std::next(job);
    }
  }

  template <typename Response>
  Response Remove(void (Job::*action)(const v1::Selector&, Targets&),
                  const v1::Selector& selector) {
    Response response;
    for (const auto& [key, job] : jobs_) ((*job).*action)(selector, *response.mutable_targets());
    if (leader_.term == 0) {
      *response.mutable_redirect() = NotLeader();
    } else if (response.targets().empty() && leader_.now < term_changed_at_ + pace()) {
      *response.mutable_redirect() = TryAgain("a new leader is still hearing from the ranks");
    } else if (!selector.node().empty()) {
      NameOtherNodes(response);
    }
    return response;
  }

  v1::DrainResponse Drain(const v1::Selector& selector) {
    auto response = Remove<v1::DrainResponse>(&Job::Drain, selector);
    bool changed = false;
    for (const v1::Target& target : response.targets()) {
      const auto& ranks = target.incarnations();
      if (std::ranges::any_of(ranks, [&](uint64_t rank) { return leader_.orders.drains(rank); })) {
        continue;
      }
      changed |= leader_.orders.AddDrain(target.incarnations(0), leader_.now);
    }
    if (changed) StoreOrders();
    response.set_unstored(!response.targets().empty() && !election_.orders_stored());
    return response;
  }

  absl::StatusOr<v1::SetCordonResponse> SetCordon(const v1::SetCordonRequest& request) {
    RETURN_IF_ERROR(ValidateNode(request.node()));
    v1::Selector selector;
    selector.set_node(request.node());
    v1::SetCordonResponse response;
    if (leader_.term == 0) {
      *response.mutable_redirect() = NotLeader();
      return response;
    }
    ASSIGN_OR_RETURN(const bool changed,
                     leader_.orders.SetCordon(request.node(), request.cordoned()));
    if (changed) {
      StoreOrders();
      Emit(Event::Kind::kCordon, absl::StrCat("the node ", request.node(), " was ",
                                              request.cordoned() ? "cordoned" : "uncordoned"));
    }
    for (const auto& [key, job] : jobs_) job->List(selector, *response.mutable_targets());
    NameOtherNodes(response);
    response.set_changed(changed);
    response.set_unstored(!election_.orders_stored());
    return response;
  }

  const Orders& orders() const { return leader_.orders; }

  void Revise(const v1::Event& event) {
    const auto found = jobs_.find(JobKey({event.job(), event.run_id()}));
    if (found != jobs_.end()) found->second->Revise(event);
  }

  bool HasFinished(const JobId& id) {
    const std::string key = JobKey(id);
    if (const auto found = jobs_.find(key); found != jobs_.end()) {
      return found->second->id() == id && found->second->finished();
    }
    const auto unloaded = static_cast<size_t>(std::ranges::count_if(jobs_, [&](const auto& job) {
      return job.second->id().job == id.job && !job.second->loaded();
    }));
    if (leader_.term != 0 && !orphaned_keys_.contains(key) && jobs_.size() < kMaxJobs &&
        unloaded < kMaxRunsLoadingPerJob / 2) {
      jobs_.emplace(key, std::make_unique<Job>(id, leader_));
    }
    return false;
  }

  v1::Redirect NotLeader() const {
    const absl::Status& store = election_.store_status();
    v1::Redirect redirect = TryAgain(
        absl::StrCat("this lighthouse is not the leader", store.ok() ? "" : ": ", store.message()));
    redirect.set_address(election_.leader_address());
    redirect.set_not_leader(true);
    return redirect;
  }

  void GiveWay() {
    election_.GiveWay();
    if (leader_.term != 0) gave_way_at_ = std::min(gave_way_at_, leader_.now);
    drains_expected_until_ = leader_.now + kTimeToAskForDrain;
  }

  bool StillNeeded() {
    if (!election_.may_lead()) return false;
    // The ranks of the last leader may be on their way here.
    if (has_stood_by_ &&
        (leader_.term == 0 || leader_.now < term_changed_at_ + kTimeToAskForDrain)) {
      if (leader_.term != 0) drains_expected_until_ = leader_.now + kTimeToAskForDrain;
      return leader_.now < drains_expected_until_;
    }
    for (const JobStatus& job : Status()) {
      if (std::ranges::any_of(job.replicas, &ReplicaStatus::draining)) {
        drains_expected_until_ = leader_.now + kTimeToAskForDrain;
      }
    }
    return !sessions_.empty() && leader_.now < drains_expected_until_;
  }

  bool HandingOver(bool has_standby) const {
    if (gave_way_at_ == kNever) return false;
    if (leader_.term != 0) {
      return has_standby && !sessions_.empty() &&
             leader_.now < gave_way_at_ + kLongestWaitForSuccessor;
    }
    return !election_.leader_address().empty() && leader_.now < term_changed_at_ + kTimeToRedirect;
  }

  void Resign() {
    election_.Resign();
    FollowElection();
  }

  Effects TakeEffects() {
    ForgetHangups();
    hangups_forgotten_ = 0;
    return std::exchange(leader_.effects, {});
  }

  const Election& election() const { return election_; }

  std::vector<JobStatus> Status() const {
    std::vector<JobStatus> status;
    for (const auto& [key, job] : jobs_) {
      if (job->has_status()) status.push_back(job->Status());
    }
    return status;
  }

 private:
  using Jobs = std::map<std::string, std::unique_ptr<Job>>;

  Duration pace() const { return std::min(leader_.config.lease, kLongestPace); }

  void StoreOrders() { election_.SetOrders(leader_.orders.ToProto()); }

  template <typename Response>
  void NameOtherNodes(Response& response) const {
    if (!response.targets().empty()) return;
    std::set<std::string> nodes;
    for (const auto& [key, job] : jobs_) job->ListNodes(nodes, kNodesNamed);
    for (const std::string& node : nodes) response.add_other_nodes(node);
  }

  // Stops routing the sessions that the jobs have hung up on since the last call.
  void ForgetHangups() {
    const std::vector<SessionId>& hangups = leader_.effects.hangups;
    while (hangups_forgotten_ < hangups.size()) sessions_.erase(hangups[hangups_forgotten_++]);
  }

  // A leader that cannot renew its lease goes on serving, since the store may be down for every
  // lighthouse. It warns the ranks, which can find out whether another has taken over.
  void WarnOfLapse() {
    if (!election_.lapsed(leader_.now)) {
      warnings_ = 0;
      return;
    }
    const Duration gap =
        leader_.now < warn_often_until_ ? pace() / kWarningsAfterDeparture : warnings_ * pace();
    if (warnings_ > 0 && leader_.now < last_warning_ + gap) return;
    warnings_ = std::min(warnings_ + 1, kMostLeasesBetweenWarnings);
    last_warning_ = leader_.now;
    Send send;
    send.message.mutable_pulse()->set_lease_lapsed(true);
    for (const auto& [session, job] : sessions_) send.to.push_back(session);
    std::ranges::sort(send.to);
    leader_.Post(std::move(send));
  }

  void AnswerProbe(SessionId session, uint64_t term) {
    const bool later = leader_.term > term;
    v1::Redirect answer = TryAgain(later ? "it leads in a later term" : "it has no later term");
    if (later) answer.set_address(leader_.config.address);
    leader_.Redirect(session, std::move(answer));
  }

  // Returns the session's job, or turns the session away and returns null.
  Job* FindOrLoad(SessionId session, const JobId& id) {
    const std::string key = JobKey(id);
    if (const auto found = jobs_.find(key); found != jobs_.end()) {
      if (found->second->id() == id) return found->second.get();
      Refuse(session,
             absl::AlreadyExistsError("another job's names have the same hash; rename it"));
    } else if (orphaned_keys_.contains(key)) {
      leader_.Redirect(session, TryAgain("waiting for the store"));
    } else if (jobs_.size() >= kMaxJobs) {
      Refuse(session, absl::ResourceExhaustedError(absl::StrCat("this lighthouse has its limit of ",
                                                                kMaxJobs, " jobs; use another")));
    } else if (HasRoomForRun(session, id.job)) {
      return jobs_.emplace(key, std::make_unique<Job>(id, leader_)).first->second.get();
    }
    return nullptr;
  }

  // Whether the job may have one more run. If not, it turns the session away.
  bool HasRoomForRun(SessionId session, const std::string& name) {
    size_t runs = 0;
    size_t loading = 0;
    for (const auto& [key, job] : jobs_) {
      if (job->id().job != name) continue;
      ++runs;
      if (!job->loaded() && job->awaits_store()) ++loading;
    }
    if (runs >= kMaxRunsPerJob) {
      Refuse(session, absl::ResourceExhaustedError(
                          absl::StrCat("this job has had its limit of ", kMaxRunsPerJob,
                                       " runs in ten minutes; wait, or use another job name")));
      return false;
    }
    if (loading < kMaxRunsLoadingPerJob) return true;
    leader_.Redirect(session, TryAgain("other runs of this job are being loaded"));
    return false;
  }

  Jobs::iterator Unload(Jobs::iterator job) {
    job->second->HangUpAll();
    if (job->second->awaits_store()) orphaned_keys_.insert(job->first);
    return jobs_.erase(job);
  }

  void Refuse(SessionId session, const absl::Status& why) {
    Emit(Event::Kind::kRefused, absl::StrCat("a rank was refused: ", why.message()));
    leader_.Dismiss(session, MakeDismissal(why));
  }

  // A new term starts from the store, even if the same process held the last one.
  void FollowElection() {
    const absl::Status& store = election_.store_status();
    if (store.ok() != std::exchange(store_was_ok_, store.ok())) {
      Emit(store.ok() ? Event::Kind::kStoreRecovered : Event::Kind::kStoreFailed,
           store.ok() ? "the store works again" : std::string(store.message()));
    }
    if (election_.term() != leader_.term) {
      while (!jobs_.empty()) Unload(jobs_.begin());
      const bool was_standby = std::exchange(leader_.term, election_.term()) == 0;
      leader_.births = 0;
      leader_.orders = leader_.term != 0 ? Orders(election_.orders(), leader_.now) : Orders();
      term_changed_at_ = leader_.now;
      if (leader_.term != 0) {
        Emit(Event::Kind::kLeading, absl::StrCat("leading, in term ", leader_.term));
        if (was_standby) {
          leader_.effects.events.back().elapsed = election_.SinceOtherLeader(leader_.now);
        }
      }
    }
    const std::string& leader = election_.leader_address();
    if (leader != std::exchange(reported_leader_, leader) && !leader.empty()) {
      has_stood_by_ = true;
      Emit(Event::Kind::kStandingBy, "standing by: the leader is at " + leader);
    }
  }

  void Emit(Event::Kind kind, std::string text) {
    leader_.effects.events.push_back({.kind = kind, .text = std::move(text)});
  }

  LeaderContext leader_;
  AwakeClock clock_;
  Election election_;
  Jobs jobs_;
  std::unordered_map<SessionId, Job*> sessions_;
  size_t hangups_forgotten_ = 0;
  // The keys of jobs that were given up while the store still owed them an answer.
  std::set<std::string> orphaned_keys_;
  Time term_changed_at_;
  Time next_claimed_term_ = Time::min();
  int warnings_ = 0;
  Time last_warning_;
  Time warn_often_until_ = Time::min();
  bool has_stood_by_ = false;
  Time gave_way_at_ = kNever;  // Set only if it was leading then.
  Time drains_expected_until_ = Time::min();
  bool store_was_ok_ = true;
  std::string reported_leader_;
};

Lighthouse::Lighthouse(LighthouseConfig config, Time now)
    : impl_(std::make_unique<Impl>(std::move(config), now)) {}

Lighthouse::~Lighthouse() = default;

void Lighthouse::OnHello(SessionId session, const v1::Hello& hello, Time now) {
  impl_->Advance(now);
  impl_->OnHello(session, hello);
}

void Lighthouse::OnReport(SessionId session, v1::Report report, Time now) {
  OnMergedReport({&session, 1}, std::move(report), now);
}

void Lighthouse::OnMergedReport(std::span<const SessionId> sessions, v1::Report report, Time now) {
  impl_->Advance(now);
  impl_->OnReport(sessions, std::move(report));
}

void Lighthouse::OnClose(SessionId session, bool rank_gone, Time now) {
  impl_->Advance(now);
  impl_->OnClose(session, rank_gone);
}

void Lighthouse::OnStoreReply(const std::string& key, const StoreReply& reply, Time now) {
  impl_->Advance(now);
  impl_->OnStoreReply(key, reply);
}

void Lighthouse::Tick(Time now) {
  impl_->Advance(now);
  impl_->Tick();
}

v1::DrainResponse Lighthouse::Drain(const v1::Selector& selector, Time now) {
  impl_->Advance(now);
  return impl_->Drain(selector);
}

v1::EvictResponse Lighthouse::Evict(const v1::Selector& selector, Time now) {
  impl_->Advance(now);
  return impl_->Remove<v1::EvictResponse>(&Job::Evict, selector);
}

absl::StatusOr<v1::SetCordonResponse> Lighthouse::SetCordon(const v1::SetCordonRequest& request,
                                                            Time now) {
  impl_->Advance(now);
  return impl_->SetCordon(request);
}

std::vector<std::string> Lighthouse::cordoned_nodes() const {
  const std::set<std::string>& nodes = impl_->orders().cordons();
  return {nodes.begin(), nodes.end()};
}

bool Lighthouse::cordoned(const std::string& node) const { return impl_->orders().cordoned(node); }

void Lighthouse::Revise(const v1::Event& event, Time now) {
  impl_->Advance(now);
  impl_->Revise(event);
}

bool Lighthouse::HandingOver(bool has_standby, Time now) {
  impl_->Advance(now);
  return impl_->HandingOver(has_standby);
}

bool Lighthouse::HasFinished(const JobId& id, Time now) {
  impl_->Advance(now);
  return impl_->HasFinished(id);
}

v1::Redirect Lighthouse::NotLeader() const { return impl_->NotLeader(); }

void Lighthouse::GiveWay(Time now) {
  impl_->Advance(now);
  impl_->GiveWay();
}

bool Lighthouse::StillNeeded(Time now) {
  impl_->Advance(now);
  return impl_->StillNeeded();
}

void Lighthouse::Resign(Time now) {
  impl_->Advance(now);
  impl_->Resign();
}

bool Lighthouse::resigned() const { return impl_->election().resigned(); }
Effects Lighthouse::TakeEffects() { return impl_->TakeEffects(); }
bool Lighthouse::leading() const { return impl_->election().term() != 0; }
uint64_t Lighthouse::term() const { return impl_->election().term(); }
std::string Lighthouse::leader_address() const { return impl_->election().leader_address(); }
absl::Status Lighthouse::store_status() const { return impl_->election().store_status(); }
std::vector<JobStatus> Lighthouse::Status() const { return impl_->Status(); }

}  // namespace lightship::protocol
