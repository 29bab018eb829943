#pragma once

#include <bit>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/collective/backend.h"
#include "lib/collective/promise.h"
#include "lib/net/data_port.h"
#include "lightship/process_group.h"

namespace lightship::test {

// The thinnest ProcessGroup over a Gloo backend. For one thread at a time.
class LocalRank : public ProcessGroup {
 public:
  LocalRank(net::DataPort& data_port, const collective::GroupSpec& spec)
      : spec_(spec), backend_(collective::MakeGlooBackend(data_port, spec)) {}

  int rank() const override { return spec_.rank; }
  int size() const override { return spec_.size; }
  collective::Backend& backend() { return *backend_; }
  void Close() { backend_.reset(); }

  Work Submit(const collective::Collective& call) override {
    if (absl::Status status = Validate(call, rank(), size(), spec_.contributors); !status.ok()) {
      return Work(status);
    }
    const collective::Promise promise(continuations_);
    ++position.number;
    const absl::Status queued = backend_->Submit(
        call, position, [promise](absl::Status result) { promise.Complete(std::move(result)); });
    return queued.ok() ? promise.work() : Work(queued);
  }

  collective::CallPosition position = {.step = 12};  // Of the last call.

 private:
  collective::GroupSpec spec_;
  std::shared_ptr<collective::ContinuationThread> continuations_ =
      std::make_shared<collective::ContinuationThread>();
  std::unique_ptr<collective::Backend> backend_;
};

// Ranks a/0, b/0, ... in one process, each with its own loopback port and its backend's thread.
class LocalGroup {
 public:
  explicit LocalGroup(int size) : LocalGroup(size, size) {}

  LocalGroup(int size, int contributors) : size_(size), contributors_(contributors) {
    for (int rank = 0; rank < size; ++rank) {
      data_ports_.push_back(net::DataPort::Listen({.host = "127.0.0.1"}).value());
    }
    NextEpoch();
  }

  // Replaces the backends and keeps the ports.
  void NextEpoch() {
    ranks_.clear();
    ++epoch_;
    for (int rank = 0; rank < size_; ++rank) {
      data_port(rank).Open(ConnectionKeyOf(rank));
      ranks_.push_back(std::make_unique<LocalRank>(data_port(rank), SpecOf(rank)));
    }
  }

  // Closes the rank's connections and its port, as its death would.
  void Kill(int rank) {
    ranks_[rank]->Close();
    data_ports_[rank].reset();
  }

  int size() const { return size_; }
  int contributors() const { return contributors_; }
  LocalRank& operator[](int rank) { return *ranks_[rank]; }
  net::DataPort& data_port(int rank) { return *data_ports_[rank]; }

  net::Peer PeerOf(int rank) {
    return {.replica = ReplicaOf(rank), .address = data_port(rank).address().ToString()};
  }

  net::ConnectionKey ConnectionKeyOf(int rank) const {
    return {.job = "test",
            .epoch = epoch_,
            .secret = "known to the whole quorum",
            .self = ReplicaOf(rank) + "/0",
            .connect_timeout = std::chrono::seconds(60)};
  }

  collective::GroupSpec SpecOf(int rank) {
    collective::GroupSpec spec = {ConnectionKeyOf(rank), rank, size_, contributors_};
    for (int other = 0; other < size_; ++other) {
      const unsigned up = (other - rank + size_) % size_;
      if (up != 0 && (size_ <= 32 || std::has_single_bit(up) || std::has_single_bit(size_ - up))) {
        spec.peers.push_back({other, PeerOf(other)});
      }
    }
    return spec;
  }

  // Starts `call(rank)` on every rank, then waits for them all.
  template <typename Call>
  std::vector<absl::Status> Run(Call call) {
    std::vector<Work> works;
    works.reserve(size_);
    for (const auto& rank : ranks_) works.push_back(call(*rank));
    std::vector<absl::Status> results;
    results.reserve(size_);
    for (const Work& work : works) results.push_back(work.Wait());
    return results;
  }

 private:
  static std::string ReplicaOf(int rank) {
    return rank < 26 ? std::string(1, static_cast<char>('a' + rank)) : absl::StrCat("r", rank);
  }

  int size_;
  int contributors_;
  uint64_t epoch_ = 0;
  std::vector<std::unique_ptr<net::DataPort>> data_ports_;
  std::vector<std::unique_ptr<LocalRank>> ranks_;
};

}  // namespace lightship::test
