#include "client/src/agent_reporter.h"

#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "lib/net/local_datagrams.h"

namespace lightship::client {

AgentReporter::AgentReporter(const std::string& agent) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(agent, '/');
  std::tie(socket_, key_) = parts;
}

void AgentReporter::OnCommit(uint64_t step) {
  if (key_.empty() || Clock::now() < next_commit_report_) return;
  next_commit_report_ = Clock::now() + std::chrono::seconds(1);
  Send(Kind::kCommitted, step, Duration::zero());
}

void AgentReporter::OnLoopEnd(bool late) {
  Send(late ? Kind::kLate : Kind::kAtEnd);
  next_commit_report_ = Time::min();  // The agent must hear at once if training goes on.
}

void AgentReporter::OnError(const absl::Status& error) const {
  if (absl::StartsWith(error.message(), protocol::kReplacedError)) Send(Kind::kReplaced);
}

void AgentReporter::Send(Kind kind, uint64_t step, Duration patience) const {
  if (key_.empty()) return;
  // If this is lost, the agent goes by the exit code.
  net::SendLocalDatagram(socket_, protocol::AgentReport{key_, kind, step}.ToString(), patience);
}

}  // namespace lightship::client
