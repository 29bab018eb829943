#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"
#include "server/store/store.h"

namespace lightship::server {

// Makes store calls on a few threads, so that its owner never waits for one. Each request is
// answered once, by the store or by the timeout. Calls for one key run one at a time, so a key that
// hangs takes up one thread only.
class StorePool {
 public:
  struct Answer {
    std::string key;
    protocol::StoreReply reply;
    bool write = false;
    Duration took{};  // Includes the wait for a thread.
  };

  // `wake` is called, on any thread, when the store has answered. It must not call the pool.
  StorePool(std::shared_ptr<Store> store, Duration timeout, std::function<void()> wake);

  // Drops the requests that have not started. Waits a moment for the rest, then leaves them behind.
  ~StorePool();

  void Submit(protocol::StoreRequest request, Time now);

  // What the store has answered, and DeadlineExceeded for requests that have run out of time.
  std::vector<Answer> TakeAnswers(Time now);

  // True if the answer to every request has been taken.
  bool idle() const;

 private:
  struct Shared;

  const std::shared_ptr<Shared> shared_;
  std::vector<std::thread> threads_;
};

}  // namespace lightship::server
