#include "tests/support/lighthouses.h"

#include <algorithm>
#include <csignal>
#include <iterator>
#include <stdexcept>
#include <utility>

#include "absl/strings/match.h"
#include "tests/support/wait.h"

namespace lightship::test {

LocalLighthouse::LocalLighthouse(server::LighthouseOptions options) {
  options.gather = std::chrono::milliseconds(20);
  options.on_event = [this](const protocol::Event& event) {
    const base::MutexLock lock(mutex_);
    if (event.kind != Kind::kCommitted) events_.push_back(event);
  };
  server_ = Require(server::LighthouseServer::Start(std::move(options)));
  Await("the lighthouse to lead", [this] { return server_->leading(); });
}

std::vector<protocol::Event> LocalLighthouse::events(Kind kind) const {
  const base::MutexLock lock(mutex_);
  std::vector<protocol::Event> found;
  std::ranges::copy_if(events_, std::back_inserter(found),
                       [&](const protocol::Event& event) { return event.kind == kind; });
  return found;
}

protocol::Event LocalLighthouse::AwaitEvent(Kind kind, const std::string& text) const {
  protocol::Event found;
  Await("an event of the lighthouse with: " + text, [&] {
    return std::ranges::any_of(events(kind), [&](const protocol::Event& event) {
      found = event;
      return absl::StrContains(event.text, text);
    });
  });
  return found;
}

protocol::JobStatus LocalLighthouse::status() const {
  std::vector<protocol::JobStatus> jobs = server_->Status();
  if (jobs.size() > 1) throw std::runtime_error("the lighthouse has several jobs");
  return jobs.empty() ? protocol::JobStatus() : std::move(jobs[0]);
}

LocalLighthouse::Role LocalLighthouse::role(const std::string& replica) const {
  for (const protocol::ReplicaStatus& each : status().replicas) {
    if (each.name == replica) return each.role;
  }
  return Role::kGone;
}

void LocalLighthouse::AwaitRole(const std::string& replica, Role wanted) const {
  Await(replica + " to change its role", [&] { return role(replica) == wanted; });
}

void LighthouseProcess::Start() {
  processes_.push_back(std::make_unique<ChildProcess>(
      ChildProcess::Spec{.command = LighthouseCommand(address(), store_), .label = "lighthouse"}));
  Await("the lighthouse to listen", [this] {
    if (!process().running()) throw std::runtime_error("the lighthouse exited");
    return ConnectToLoopback(port()).valid();
  });
}

void LighthouseProcess::Kill() {
  process().Signal(SIGKILL);
  process().Wait();
}

std::vector<std::string> LighthouseCommand(const std::string& listen, const std::string& store) {
  return {LIGHTSHIP_BINARY, "lighthouse", "--http=off", "--listen", listen, "--store", store};
}

}  // namespace lightship::test
