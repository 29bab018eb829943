#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "lib/base/mutex.h"
#include "server/lighthouse/server.h"
#include "tests/server/raw_client.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::server {

// A lighthouse in this process, and the events that it has reported.
class ServerFixture : public testing::Test {
 protected:
  using Kind = protocol::Event::Kind;
  using Message = v1::LighthouseMessage;

  void Start() { server_ = test::Require(LighthouseServer::Start(options_)); }
  const std::string& address() const { return server_->address(); }

  // The replica named by each event of this kind so far.
  std::vector<std::string> Heard(Kind kind) {
    const base::MutexLock lock(mutex_);
    std::vector<std::string> replicas;
    for (const protocol::Event& event : events_) {
      if (event.kind == kind) replicas.push_back(event.replica);
    }
    return replicas;
  }

  void AwaitEvents(Kind kind, size_t count) {
    test::Await("an event", [&] { return Heard(kind).size() >= count; });
  }

  base::Mutex mutex_;
  std::vector<protocol::Event> events_ ABSL_GUARDED_BY(mutex_);
  LighthouseOptions options_ = {.gather = Duration::zero(),
                                .on_event =
                                    [this](const protocol::Event& event) {
                                      const base::MutexLock lock(mutex_);
                                      events_.push_back(event);
                                    },
                                .store_timeout = test::kPatience};
  std::unique_ptr<LighthouseServer> server_;
};

}  // namespace lightship::server
