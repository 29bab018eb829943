#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/agent_report.h"

namespace lightship::client {

// Tells the `lightship run` that started this process, if one did, how its steps are going.
class AgentReporter {
 public:
  // `agent` is the value of LIGHTSHIP_AGENT, which may be empty.
  explicit AgentReporter(const std::string& agent);

  // Commits are passed on once a second at most, and never wait. For one thread at a time.
  void OnCommit(uint64_t step);

  // A loop has ended, with the final state or `late`. For the thread that calls OnCommit.
  void OnLoopEnd(bool late);

  // These wait for up to a second if the agent is behind. Thread-safe.
  void OnDrained() const { Send(Kind::kDrained); }
  void OnFinished() const { Send(Kind::kFinished); }
  void OnError(const absl::Status& error) const;

 private:
  using Kind = protocol::AgentReport::Kind;

  void Send(Kind kind, uint64_t step = 0, Duration patience = std::chrono::seconds(1)) const;

  std::string socket_;
  std::string key_;
  Time next_commit_report_ = Time::min();
};

}  // namespace lightship::client
