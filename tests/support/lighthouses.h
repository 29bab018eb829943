#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/protocol/common/effects.h"
#include "server/lighthouse/server.h"
#include "tests/support/child_process.h"
#include "tests/support/loopback.h"

namespace lightship::test {

// A real lighthouse on threads of this process, which keeps its events.
class LocalLighthouse {
 public:
  using Kind = protocol::Event::Kind;
  using Role = protocol::ReplicaStatus::Role;

  // A job's first quorum hardly waits for latecomers: set min_replicas to have them all in it.
  explicit LocalLighthouse(server::LighthouseOptions options = {});

  const std::string& address() const { return server_->address(); }

  // The events so far of one kind. Those of kCommitted are not kept.
  std::vector<protocol::Event> events(Kind kind) const;

  // Waits for an event whose text contains `text`, and returns the first.
  protocol::Event AwaitEvent(Kind kind, const std::string& text = "") const;

  // The status of the only job, or an empty status if there is no job.
  protocol::JobStatus status() const;

  // kGone for a replica that is not listed.
  Role role(const std::string& replica) const;
  void AwaitRole(const std::string& replica, Role role) const;

 private:
  mutable base::Mutex mutex_;
  std::vector<protocol::Event> events_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<server::LighthouseServer> server_;
};

// `lightship lighthouse` as a process, which keeps its address across restarts.
class LighthouseProcess {
 public:
  // Starts nothing yet.
  explicit LighthouseProcess(std::string store) : store_(std::move(store)) {}

  // Returns once it accepts connections.
  void Start();
  void Kill();

  std::string address() const { return port_.address(); }
  uint16_t port() const { return port_.port(); }
  ChildProcess& process() { return *processes_.back(); }

 private:
  std::string store_;
  ReservedPort port_;
  std::vector<std::unique_ptr<ChildProcess>> processes_;
};

// The command line of the built `lightship lighthouse`.
std::vector<std::string> LighthouseCommand(const std::string& listen, const std::string& store);

}  // namespace lightship::test
