#pragma once

#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/net/dial.h"
#include "lib/net/uplink.h"
#include "lib/protocol/common/leader_search.h"

namespace grpc {
class ClientContext;
}

namespace lightship::net {

// Sends the probes of one search for a later leader, one after another, from a thread of its own.
class LeaderProbe {
 public:
  using Probe = protocol::LeaderSearch::Probe;
  // Takes the address in a probe's answer, or an empty string, and returns the next probe, if any.
  using OnAnswer = std::function<std::optional<Probe>(const std::string& leader)>;

  // Gives the servers that a probe's target stands for.
  using Locate = std::function<std::vector<Target>(const Probe& probe)>;

  // Both functions are called on the probe's thread. `settings` must outlive this.
  LeaderProbe(const Uplink::Settings& settings, Probe first, Locate locate, OnAnswer on_answer);

  // Stops asking, and returns once `on_answer` is no longer being called.
  ~LeaderProbe();

 private:
  std::string Ask(const Target& target, const v1::Hello& hello);

  const Uplink::Settings& settings_;
  base::Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  grpc::ClientContext* asking_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::thread thread_;
};

}  // namespace lightship::net
