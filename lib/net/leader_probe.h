#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "lib/net/uplink.h"

namespace grpc {
class ClientContext;
}

namespace lightship::net {

// Asks each address once, from a thread of its own, whether it leads in a later term. A leader that
// is cut off from the store cannot find that out, and its ranks would never look elsewhere.
class LeaderProbe {
 public:
  // `hello` is one that was welcomed, with the term of its Welcome. `found` is called at most once,
  // on the scout's thread, with the later leader's address. `settings` must outlive this.
  LeaderProbe(const Uplink::Settings& settings, v1::Hello hello,
              std::function<void(const std::string&)> found);

  // Stops asking, and returns once `found` is no longer being called.
  ~LeaderProbe();

  bool done() const { return done_; }

 private:
  // Empty unless it knows of one.
  std::string Ask(const Address& address);

  const Uplink::Settings& settings_;
  v1::SessionRequest question_;
  std::atomic<bool> done_ = false;
  std::mutex mutex_;
  bool stopping_ = false;
  grpc::ClientContext* asking_ = nullptr;
  std::thread thread_;
};

}  // namespace lightship::net
