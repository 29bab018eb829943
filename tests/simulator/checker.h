#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "lib/protocol/common/effects.h"
#include "lightship/v1/operator.pb.h"
#include "tests/simulator/history.h"

namespace lightship::sim {

// What has passed over one of a lighthouse's open sessions.
struct Session {
  v1::Hello hello;
  uint64_t term = 0;
  uint64_t birth = 0;
  std::optional<v1::Position> position;
  bool drain = false;
  bool cordoned = false;  // The lighthouse had stored a cordon on its node before it began.
  bool joining = false;
  bool vetoed = false;  // In the epoch that it asks to leave behind.
  bool caught_up = false;
  std::optional<uint64_t> until;
  uint64_t history = 0;  // Of the record that it last had an epoch from.
};
using Sessions = std::map<protocol::SessionId, Session>;

// Holds what lighthouses store and say against the promises. Like StepChecker, it shares nothing
// with the production code but the messages and their decoding.
class Checker {
 public:
  explicit Checker(World& world) : world_(world) {}

  History& history(const std::string& job);

  // An operator's requests. `sessions` are those of the lighthouse that has answered.
  void OnDrainRequested(const v1::DrainResponse& response, Sessions& sessions);
  void OnCordonRequested(const v1::SetCordonRequest& request);

  // `term` is that of the lighthouse.
  Session OnHello(const v1::Hello& hello, uint64_t term) const;
  void OnReport(Session& session, const v1::Report& report);
  // `sessions` are all those of the lighthouse that speaks.
  void OnAnnounced(Session& session, const v1::LighthouseMessage& message,
                   const Sessions& sessions);
  void OnEvent(const protocol::Event& event);
  // Whether the event's epoch has had its ending announced with no write.
  bool EndedAsPrepared(const protocol::Event& event);
  // A lighthouse with these sessions asks to store a job's record.
  void OnWriteBegun(const std::string& value, const Sessions& sessions);

  void OnStored(const std::string& key, const std::string& value);
  void OnWriteRefused(const std::string& key, const std::string& value);
  void OnWiped();

 private:
  // A term, and an epoch.
  using View = std::tuple<const History*, uint64_t, uint64_t>;

  // Decodes a job's record, and looks up the processes that it has only the births of.
  absl::StatusOr<v1::JobRecord> Decode(const std::string& value) const;
  void OnPlanned(History& job, const v1::JobRecord& record, const Sessions& sessions);
  void CheckCordons(History& job, const v1::JobRecord& record, const History::Epoch& before,
                    const Sessions& sessions);
  void CheckStart(History& job, const Session& session, const v1::Plan& plan,
                  const Sessions& sessions);
  void OnLeaderStored(const v1::LeaderRecord& leader);
  void OnJobStored(v1::JobRecord record);
  void OnStarted(History& job, const v1::JobRecord& record);
  void OnEnded(History& job, uint64_t history, uint64_t term, const v1::PastEpoch& past);
  void CheckVerdict(History& job, const Session& session, const v1::Verdict& verdict);

  World& world_;
  std::map<std::string, History> jobs_;
  // Every process that has been welcomed, by its job, replica, rank and birth.
  std::map<std::tuple<std::string, std::string, uint32_t, uint64_t>, v1::Endpoint> welcomed_;
  v1::LeaderRecord leader_;
  bool wiped_ = false;
  // Whatever an operator has ever asked for, whether or not it was stored.
  std::set<uint64_t> asked_to_drain_;
  std::set<std::string> cordoned_;
  std::set<std::string> uncordoned_;
  std::set<View> proposed_;
  // The epochs, by history and number, that were proposed with one holder, which was draining.
  std::set<History::Key> handovers_;
  std::map<View, uint64_t> commits_known_;
};

}  // namespace lightship::sim
