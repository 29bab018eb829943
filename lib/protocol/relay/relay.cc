#include "lib/protocol/relay/relay.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/merged_report.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {
namespace {

// What one rank may send in a tick before its reports wait for the next. Each counts as at least
// kLeastReportBytes, which leaves room for 25,000 steps a second.
constexpr size_t kBytesPerTick = 128 << 10;
constexpr size_t kLeastReportBytes = 256;
// A message of this size still fits the lighthouse's limit together with the rest of its batch.
constexpr size_t kMostBytes = kMaxMessageBytes - (1 << 20);

// The figures of this many ranks fit into what that leaves.
constexpr int kMostRanksMerged = 256;

// In a large job, a heartbeat or an early vote waits for its siblings' for this part of
// heartbeat_timeout, up to a limit.
constexpr int kHoldsPerTimeout = 16;
constexpr std::chrono::milliseconds kLongestHold{250};

Duration HeartbeatTimeoutOf(const v1::Hello& hello) {
  return std::chrono::milliseconds(
      std::min<uint64_t>(hello.settings().heartbeat_timeout_ms(), kMaxTimeout.count()));
}

Duration LongHold(const v1::Settings& settings) {
  return std::chrono::milliseconds(
      std::min<uint64_t>(settings.heartbeat_timeout_ms() / kHoldsPerTimeout, kLongestHold.count()));
}

}  // namespace

Relay::Relay(std::string node, Time now) : node_(std::move(node)), clock_(now, 3 * kTick) {}

void Relay::OnHello(SessionId id, v1::Hello hello, Time now) {
  clock_.Advance(now);
  // A rank behind another sidecar is on that one's node.
  if (!hello.relayed() && !hello.node_chosen()) hello.set_node(node_);
  hello.set_relayed(true);
  const auto job = jobs_.try_emplace({hello.job(), hello.run_id()}).first;
  job->second.large |=
      were_large_.contains(job->first) ||
      IsLargeJob(hello.settings().min_replicas(), hello.settings().ranks_per_replica());
  const auto session = sessions_.emplace(id, Session{std::move(hello), job, clock_.now()}).first;
  job->second.sessions.emplace(std::pair(session->second.hello.rank(), id), &session->second);
  if (session->second.hello.ByteSizeLong() > kBytesPerTick) return Reject(session);
  if (open_) Announce(session);
}

void Relay::Announce(Sessions::iterator session) {
  if (session->second.hello.may_relocate() && !local_host_.empty()) {
    v1::Redirect redirect = TryAgain("peers on other machines cannot reach a loopback address");
    redirect.set_relocate_to(local_host_);
    return TurnAway(session, std::move(redirect));
  }
  *Upstream(session->first).mutable_hello() = session->second.hello;
  session->second.announced = true;
  asking_since_ = std::min(asking_since_, clock_.now());
}

void Relay::OnReport(SessionId id, v1::Report report, Time now) {
  clock_.Advance(now);
  const auto found = sessions_.find(id);
  if (found == sessions_.end() || !found->second.welcomed) return;
  const size_t bytes = report.ByteSizeLong();
  if (bytes > kMostBytes) return Reject(found);

  Session& session = found->second;
  const bool within_budget = session.bytes_this_tick < kBytesPerTick;
  session.bytes_this_tick += std::max(bytes, kLeastReportBytes);
  session.drain = report.drain();
  session.epoch = report.ended() || report.finished() ? 0 : report.epoch();
  session.votes_cast = report.round() + (report.has_vote() ? 1 : 0);
  const bool yes = report.vote().yes() && !report.heartbeat();
  const bool last_yes = yes && LastToVote(session);
  // A verdict needs every yes, so waiting for the others here delays nothing.
  const bool can_wait = report.heartbeat() || (yes && !last_yes);
  Hold(session, std::move(report));

  Job& job = session.job->second;
  const bool due = job.large ? last_yes || job.held == job.sessions.size() : !can_wait;
  if (due && within_budget) return Release(job);
  const Duration hold = job.large && can_wait ? LongHold(session.hello.settings()) : Duration();
  job.release_at = std::min(job.release_at, clock_.now() + hold);
}

bool Relay::LastToVote(const Session& voter) {
  return std::ranges::none_of(voter.job->second.sessions, [&](const auto& entry) {
    const Session& other = *entry.second;
    return other.epoch == voter.epoch && other.votes_cast < voter.votes_cast;
  });
}

void Relay::Hold(Session& session, v1::Report report) {
  if (!session.held) {
    ++session.job->second.held;
  } else {
    // These two are all that a later report may leave out.
    if (session.held->heartbeat()) report.set_heartbeat(true);
    if (session.held->has_links() && !report.has_links()) {
      *report.mutable_links() = session.held->links();
    }
  }
  session.held = std::move(report);
}

void Relay::Release(Job& job) {
  job.held = 0;
  job.release_at = kNever;
  // The positions in `up_.messages` of the reports that can take more ranks, by replica and
  // content.
  std::map<std::pair<std::string, std::string>, size_t> open;
  v1::RankFigures own;
  for (const auto& [key, session] : job.sessions) {
    const SessionId id = key.second;
    if (!session->held) continue;
    v1::Report report = *std::exchange(session->held, std::nullopt);
    if (report.heartbeat()) asking_since_ = std::min(asking_since_, clock_.now());
    if (!may_merge_) {
      *Upstream(id).mutable_report() = std::move(report);
      continue;
    }
    own.Clear();
    MoveFiguresOut(report, own);
    const auto [like, first] = open.try_emplace(
        {session->hello.replica(), report.SerializeAsString()}, up_.messages.size());
    if (first) *Upstream(id).mutable_report() = std::move(report);
    v1::RankMessage& merged = up_.messages[like->second];
    if (!first) merged.add_more_channels(static_cast<uint64_t>(id));
    merged.mutable_report()->mutable_figures()->MergeFrom(own);
    if (merged.more_channels_size() + 1 == kMostRanksMerged) open.erase(like);
  }
}

void Relay::OnClose(SessionId id, bool rank_gone, Time now) {
  clock_.Advance(now);
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return;
  if (found->second.held) Release(found->second.job->second);
  Forget(found, /*tell_lighthouse=*/rank_gone, /*tell_rank=*/false);
}

void Relay::OnStreamOpened(const std::string& local_host, Time now) {
  clock_.Advance(now);
  local_host_ = local_host;
  open_ = true;
  for (auto next = sessions_.begin(); next != sessions_.end();) Announce(next++);
}

void Relay::OnStreamClosed(const std::string& why, Time now) {
  clock_.Advance(now);
  open_ = answered_ = may_merge_ = false;
  asking_since_ = kNever;
  trouble_ = why;
  up_.messages.clear();
  std::set<JobId> large;
  for (const auto& [id, job] : jobs_) {
    if (job.large) large.insert(id);
  }
  if (!large.empty()) were_large_ = std::move(large);
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    const auto session = next++;
    session->second.announced = false;
    if (!session->second.welcomed) continue;
    Complain();
    Forget(session, /*tell_lighthouse=*/false, /*tell_rank=*/true);
  }
}

void Relay::OnDelivery(const v1::Delivery& delivery, Time now) {
  clock_.Advance(now);
  if (!open_) return;
  answered_ = true;
  may_merge_ = may_merge_ || delivery.may_merge();
  asking_since_ = kNever;
  if (const v1::Redirect& redirect = delivery.message().redirect(); redirect.not_leader()) {
    up_.hang_up = true;
    up_.redirect = redirect.address();
    return OnStreamClosed(redirect.reason(), now);
  }
  // The sidecar looks for a later leader on behalf of all its ranks.
  if (delivery.message().pulse().lease_lapsed()) return;
  Send send{.message = delivery.message()};
  for (const uint64_t channel : delivery.channels()) {
    const auto session = sessions_.find(SessionId{channel});
    if (session == sessions_.end()) continue;
    if (delivery.has_hangup()) {
      Forget(session, /*tell_lighthouse=*/false, /*tell_rank=*/true);
      continue;
    }
    send.to.push_back(session->first);
    if (send.message.has_quorum()) {
      const v1::Plan& plan = send.message.quorum().plan();
      session->second.job->second.large =
          IsLargeJob(plan.members(), session->second.hello.settings().ranks_per_replica());
      session->second.epoch = plan.epoch();
      session->second.votes_cast = 0;
    }
    if (!send.message.has_welcome()) continue;
    session->second.welcomed = true;
    if (std::exchange(complained_, false)) up_.notices.emplace_back("a lighthouse answers again");
  }
  if (!send.to.empty()) down_.sends.push_back(std::move(send));
}

void Relay::Tick(Time now) {
  clock_.Advance(now);
  if (const Duration patience = Patience();
      asking_since_ != kNever && clock_.now() - asking_since_ >= patience) {
    up_.hang_up = up_.silent = true;
    OnStreamClosed(absl::StrCat("no answer for ", base::FormatDuration(patience)), now);
  }
  for (auto& [id, job] : jobs_) {
    if (job.release_at <= clock_.now()) Release(job);
  }
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    const auto session = next++;
    session->second.bytes_this_tick = 0;
    if (session->second.welcomed || clock_.now() < WelcomeDeadline(session->second)) continue;
    if (!answered_) Complain();
    TurnAway(session, TryAgain(answered_ ? "the lighthouse is slow to answer"
                                         : "the sidecar has no lighthouse: " + trouble_));
  }
}

// Just under what the rank waits, so that it is told the reason before it tries another address.
// With no stream it is told early, unless its job is so large that the leader may only be too busy
// to accept one.
Time Relay::WelcomeDeadline(const Session& session) {
  const bool may_be_busy = session.announced || session.job->second.large;
  const Duration timeout = may_be_busy ? HeartbeatTimeoutOf(session.hello) : Duration();
  return session.since + std::max(timeout, kLeastTimeToOpen) * 3 / 4;
}

// How long to wait for a silent lighthouse. It is no longer than the ranks themselves would wait.
Duration Relay::Patience() const {
  // A new leader hears every Hello at once. Half the timeout leaves the other half to find another.
  Duration for_hellos = kLeastTimeToOpen;
  Duration for_reports = Duration::max();
  for (const auto& [id, session] : sessions_) {
    const Duration timeout = HeartbeatTimeoutOf(session.hello);
    for_hellos = std::max(for_hellos, timeout / 2);
    if (session.welcomed) for_reports = std::min(for_reports, timeout);
  }
  // One job's short timeout must not make the stream of all jobs jumpy.
  return for_reports == Duration::max() ? for_hellos : std::max(for_reports, kLeastTimeToOpen / 2);
}

void Relay::Complain() {
  if (!std::exchange(complained_, true)) up_.notices.push_back("no lighthouse: " + trouble_);
}

v1::RankMessage& Relay::Upstream(SessionId session) {
  v1::RankMessage& message = up_.messages.emplace_back();
  message.set_channel(static_cast<uint64_t>(session));
  return message;
}

void Relay::TurnAway(Sessions::iterator session, v1::Redirect redirect) {
  *down_.sends.emplace_back(Send{{session->first}}).message.mutable_redirect() =
      std::move(redirect);
  Forget(session, /*tell_lighthouse=*/true, /*tell_rank=*/true);
}

// Dismisses a rank that has sent too large a message. The lighthouse would close the whole stream
// for that message, and with it the other ranks' sessions.
void Relay::Reject(Sessions::iterator session) {
  *down_.sends.emplace_back(Send{{session->first}}).message.mutable_dismissal() = MakeDismissal(
      absl::ResourceExhaustedError("a message is too large for the sidecar to relay"));
  Forget(session, /*tell_lighthouse=*/true, /*tell_rank=*/true);
}

void Relay::Forget(Sessions::iterator session, bool tell_lighthouse, bool tell_rank) {
  const SessionId id = session->first;
  if (tell_lighthouse && session->second.announced) Upstream(id).mutable_hangup();
  if (tell_rank) down_.hangups.push_back(id);
  const auto job = session->second.job;
  if (session->second.held) --job->second.held;
  job->second.sessions.erase({session->second.hello.rank(), id});
  if (job->second.sessions.empty()) jobs_.erase(job);
  sessions_.erase(session);
}

UpstreamEffects Relay::TakeUpstream() { return std::exchange(up_, {}); }
Effects Relay::TakeDownstream() { return std::exchange(down_, {}); }

bool Relay::draining() const {
  return std::ranges::any_of(sessions_, [](const auto& entry) { return entry.second.drain; });
}

}  // namespace lightship::protocol
