#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "lib/base/mutex.h"
#include "lib/net/data_port.h"
#include "lib/net/socket.h"
#include "lightship/v1/session.pb.h"

namespace lightship::client {

// Runs the link tests that a lighthouse asks a rank for, one at a time and in the background.
// Thread-safe.
class LinkTester {
 public:
  using Done = std::function<void(v1::LinkResult)>;
  // Tries NCCL with a peer until a deadline.
  using TestNccl = std::function<absl::Status(const net::Peer&, Time, const net::Cancellation&)>;

  // Makes the port answer other ranks' tests, and says so in the rank's capabilities.
  static void Offer(net::DataPort& port, v1::Hello& identity);

  // `identity` must outlive this. The functions are called on the tester's thread, with no mutex
  // held.
  LinkTester(const v1::Hello& identity, TestNccl test_nccl, Done done)
      : identity_(identity), test_nccl_(std::move(test_nccl)), done_(std::move(done)) {}
  ~LinkTester() { Stop(); }

  // Starts a test without blocking. One that is still running is given up, and has no result.
  void Start(v1::LinkTest test) ABSL_LOCKS_EXCLUDED(mutex_);

  // Gives up any test, ignores later ones, and joins the thread.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void Serve() ABSL_LOCKS_EXCLUDED(mutex_);
  v1::LinkResult Run(const v1::LinkTest& test, const net::Cancellation& cancellation) const;

  const v1::Hello& identity_;
  const TestNccl test_nccl_;
  const Done done_;

  base::Mutex mutex_;
  base::CondVar changed_;
  std::optional<v1::LinkTest> next_ ABSL_GUARDED_BY(mutex_);
  net::Cancellation* running_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mutex_);  // Started for the first test.
};

}  // namespace lightship::client
