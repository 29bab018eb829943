#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "client/src/state/chunk_source.h"
#include "client/src/state/gate.h"
#include "client/src/state/heal_route.h"
#include "lib/base/mutex.h"
#include "lib/net/data_port.h"

namespace lightship::client {

// The donor's side of a heal in chunks. For one epoch, it answers any member that connects, with a
// thread for each connection. A connection that breaks or talks nonsense is closed, and is left to
// the joiner to report. Thread-safe.
class ChunkServer {
 public:
  // Starts to accept connections. `failed` is called from a background thread if this rank cannot
  // read its own state or serve at all. It must not destroy this.
  static absl::StatusOr<std::unique_ptr<ChunkServer>> Start(
      const HealRoute& route, std::function<void(absl::Status)> failed);

  // Withdraws the state, and joins the threads.
  ~ChunkServer();

  // Answers the requests for this round, which have waited until now. Rounds must ascend.
  void Offer(uint64_t round, std::shared_ptr<ChunkSource> source) ABSL_LOCKS_EXCLUDED(mutex_);
  // Ends the offer, if there is one. Once this returns its memory is no longer read. It never waits
  // for the network.
  void Withdraw() ABSL_LOCKS_EXCLUDED(mutex_);

  // Blocks until that many joiners have said that they have all, or until the cancellation.
  absl::Status AwaitJoiners(uint32_t count, const net::Cancellation& cancellation);

  // Gradients have the link first: while this is set, only urgent requests are answered.
  void SetReducing(bool reducing) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Offered {
    uint64_t round = 0;
    std::shared_ptr<ChunkSource> source;  // Used only inside the gate.
    Gate gate;
  };
  struct Worker {
    std::thread thread;
    std::atomic<bool> done = false;
  };
  class Reply;

  ChunkServer(const HealRoute& route, std::function<void(absl::Status)> failed);

  absl::Status AcceptAll();
  absl::Status AnswerAll(const net::Connection& connection);
  // Blocks until the request can be answered. Null if its round is over.
  std::shared_ptr<Offered> AwaitOffer(const Request& request) ABSL_LOCKS_EXCLUDED(mutex_);

  const std::shared_ptr<net::DataPort> port_;
  const net::ConnectionKey key_;
  const std::shared_ptr<collective::NcclGroup> nccl_;  // May be null.
  const std::function<void(absl::Status)> failed_;
  net::Cancellation stop_;
  std::atomic<uint32_t> joiners_done_ = 0;
  net::Descriptor joiner_done_;  // An event.
  std::thread acceptor_;
  std::list<Worker> workers_;  // For the acceptor's thread, and then for the destructor.

  base::Mutex mutex_;
  base::CondVar changed_;
  std::shared_ptr<Offered> offered_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_round_ ABSL_GUARDED_BY(mutex_) = 0;  // The first that has not been offered.
  bool reducing_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::client
