#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"
#include "lib/protocol/lighthouse/config.h"
#include "lightship/v1/operator.pb.h"

namespace lightship::v1 {
class Event;
}

namespace lightship::protocol {

// The lighthouse's side of the protocol, for any number of jobs, leader election included. It has
// no socket, thread or clock: the driver feeds it inputs, one at a time with times that do not go
// back, and carries out the effects. No input can make it fail.
class Lighthouse {
 public:
  Lighthouse(LighthouseConfig config, Time now);
  ~Lighthouse();

  // The first message of a session. Whatever is wrong with it earns a dismissal that says so.
  void OnHello(SessionId session, const v1::Hello& hello, Time now);

  // OnReport and OnClose ignore a session that the lighthouse does not know.
  void OnReport(SessionId session, v1::Report report, Time now);
  // A report that a sidecar has merged, with its sessions in the order of their figures.
  void OnMergedReport(std::span<const SessionId> sessions, v1::Report report, Time now);

  // The session is over. With `rank_gone` the rank is lost at once. Without, as when a relay's
  // stream breaks, it has heartbeat_timeout to come back.
  void OnClose(SessionId session, bool rank_gone, Time now);

  void OnStoreReply(const std::string& key, const StoreReply& reply, Time now);

  void Tick(Time now);

  // An operator's requests. A selector with nothing set picks every replica. Drains and cordons
  // hold at once, and last through a failover once the leader record has them.
  v1::DrainResponse Drain(const v1::Selector& selector, Time now);
  v1::EvictResponse Evict(const v1::Selector& selector, Time now);
  // InvalidArgument for a bad name, and ResourceExhausted if too many nodes are cordoned.
  absl::StatusOr<v1::SetCordonResponse> SetCordon(const v1::SetCordonRequest& request, Time now);
  // In lower case, and sorted. Empty on a standby.
  std::vector<std::string> cordoned_nodes() const;
  bool cordoned(const std::string& node) const;

  // Gives a job's record the final form of one of its events, for the next leader.
  void Revise(const v1::Event& event, Time now);

  // For agents. The record of a job that is not loaded is read, so the
  // answer may be false at first.
  bool HasFinished(const JobId& id, Time now);
  // What to tell a client if this lighthouse does not lead.
  v1::Redirect NotLeader() const;

  // Begins to stop. A standby may take over at once, and until one does, this goes on serving.
  void GiveWay(Time now);
  // After GiveWay: no other lighthouse has taken over, and some rank is draining or may be about to
  // say so. It reads every rank.
  bool StillNeeded(Time now);
  // After GiveWay: it has ranks and is waiting for a standby to take them, or it has only just been
  // replaced, so that clients still come here and need to be told where to go.
  bool HandingOver(bool has_standby, Time now);

  // Stops serving for good, and lets a standby take over at once. resigned() turns true when that
  // has been stored, or if there was nothing to hand over.
  void Resign(Time now);
  bool resigned() const;

  // Everything asked for since the last call.
  Effects TakeEffects();

  bool leading() const;
  // The term in which this lighthouse leads, or 0.
  uint64_t term() const;
  // On a standby, the leader's address, or empty if that is not known.
  std::string leader_address() const;

  // The last error in reading or writing the leader record, or OK. DataLoss if it is damaged, and
  // FailedPrecondition if a later release wrote it. It is left untouched, and tried again.
  absl::Status store_status() const;

  std::vector<JobStatus> Status() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lightship::protocol
