#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lib/base/clock.h"
#include "lib/protocol/common/awake_clock.h"
#include "lib/protocol/common/effects.h"

namespace lightship::protocol {

// What a Relay asks its driver to do with the stream to the lighthouse, in the order of the fields.
struct UpstreamEffects {
  std::vector<v1::RankMessage> messages;
  // Close the stream and open another, to `redirect` if that is set.
  bool hang_up = false;
  std::string redirect;
  bool silent = false;  // The hang-up is because the lighthouse stopped answering.
  // Sentences for the log.
  std::vector<std::string> notices;
};

// A sidecar's side of the protocol: it carries the sessions of local ranks as the channels of one
// stream. It has no socket, thread or clock.
//
// It holds a report back for a moment if its siblings' are likely to follow, and sends those that
// are alike as one. The lighthouse's work then follows the number of nodes.
//
// It adopts no term and replays no report. When the stream ends, so does every session that was
// welcomed on it, and each rank hears the next leader's term for itself.
class Relay {
 public:
  // Tick is to be called this often.
  static constexpr Duration kTick = std::chrono::milliseconds(20);

  Relay(std::string node, Time now);

  // Inputs from local ranks. They mean the same as Lighthouse's.
  void OnHello(SessionId id, v1::Hello hello, Time now);
  void OnReport(SessionId id, v1::Report report, Time now);
  void OnClose(SessionId id, bool rank_gone, Time now);

  // Inputs from the stream to the lighthouse. `local_host` is this machine's address on the way
  // there, or empty if that is loopback or unknown.
  void OnStreamOpened(const std::string& local_host, Time now);
  void OnStreamClosed(const std::string& why, Time now);
  void OnDelivery(const v1::Delivery& delivery, Time now);

  void Tick(Time now);

  UpstreamEffects TakeUpstream();
  // The effects for local ranks, which are only sends and hangups.
  Effects TakeDownstream();

  size_t sessions() const { return sessions_.size(); }
  // A local rank has asked for a drain, and is still here.
  bool draining() const;

 private:
  struct Session;
  // The sessions of one job.
  struct Job {
    std::map<std::pair<uint32_t, SessionId>, Session*> sessions;  // In the order of their ranks.
    size_t held = 0;                                              // How many of them hold a report.
    Time release_at = kNever;  // The first tick from then on sends those.
    bool large = false;
  };
  using Jobs = std::map<JobId, Job>;
  struct Session {
    v1::Hello hello;
    Jobs::iterator job;
    Time since;
    bool announced = false;  // Its Hello is on the present stream.
    bool welcomed = false;
    bool drain = false;
    // The epoch in which the rank still has votes to cast, or 0, and how many it has cast there.
    uint64_t epoch = 0;
    uint64_t votes_cast = 0;
    // A report says all there is to say, so a later one replaces one that has not been sent.
    std::optional<v1::Report> held;
    size_t bytes_this_tick = 0;
  };
  using Sessions = std::map<SessionId, Session>;

  void Announce(Sessions::iterator session);
  static bool LastToVote(const Session& voter);
  static void Hold(Session& session, v1::Report report);
  void Release(Job& job);
  v1::RankMessage& Upstream(SessionId session);
  void TurnAway(Sessions::iterator session, v1::Redirect redirect);
  void Forget(Sessions::iterator session, bool tell_lighthouse, bool tell_rank);
  void Reject(Sessions::iterator session);
  void Complain();
  static Time WelcomeDeadline(const Session& session);
  Duration Patience() const;

  std::string node_;
  AwakeClock clock_;
  UpstreamEffects up_;
  Effects down_;

  Sessions sessions_;
  Jobs jobs_;
  // As of the last stream that had any, since a new leader may send no quorum that shows it.
  std::set<JobId> were_large_;
  std::string local_host_;
  bool open_ = false;
  bool may_merge_ = false;      // The other end of the present stream takes merged reports.
  bool answered_ = false;       // The present stream has brought an answer.
  Time asking_since_ = kNever;  // When the oldest unanswered Hello or heartbeat was sent.
  std::string trouble_ = "no answer yet";
  bool complained_ = false;
};

}  // namespace lightship::protocol
