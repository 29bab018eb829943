#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/src/state/chunk.h"
#include "lib/base/clock.h"
#include "lib/collective/nccl/group.h"
#include "lib/net/connection.h"
#include "lib/net/connection_key.h"
#include "lib/net/flow_tuner.h"
#include "lib/net/peer.h"
#include "lib/net/socket.h"

namespace lightship::client {

// One connection from a joiner to a donor, made on first use and again after a failure. For one
// thread at a time. Each call blocks, and fails with:
//
//   Cancelled            The donor has left the request's round.
//   FailedPrecondition   The donor lists its state differently.
//   a LinkError          The link broke or timed out, or the bytes are damaged.
//
// or with the cancellation's reason, or with the error of a callback.
class DonorLink {
 public:
  // `cancellation` must outlive this.
  DonorLink(net::ConnectionKey key, net::Peer donor, const net::Cancellation& cancellation);

  // The donor's outline, or nothing if the request has its digest. Its tensors are said to be on
  // `gpu`, if there is one, where the donor can send them by NCCL.
  absl::StatusOr<std::optional<Snapshot>> FetchOutline(const Request& request,
                                                       std::optional<Device> gpu);
  // The donor's hash of each chunk. `meanwhile` runs while the donor works on them.
  absl::StatusOr<std::vector<uint64_t>> FetchHashes(const Request& request,
                                                    absl::FunctionRef<absl::Status()> meanwhile);
  // Calls `take` with each chunk as it arrives.
  absl::Status FetchBytes(
      const Request& request,
      absl::FunctionRef<absl::Status(const Chunk&, std::span<const std::byte>)> take);

  // Has the chunks sent from the donor's GPU to the memory that `place` gives for a run of them,
  // and checks their hashes. Returns false, with nothing written, if the donor cannot. After a
  // failure that memory may hold anything.
  absl::StatusOr<bool> FetchByNccl(Request request, collective::NcclGroup& nccl,
                                   absl::FunctionRef<Tensor(const Chunk&)> place);

  // Tells the donor that the joiner has all that it needs.
  absl::Status SayDone() { return Send({.ask = Request::Ask::kNothing}); }

  // From now on, fails a call for which the donor is silent this long. Nothing means no limit.
  void SetPatience(std::optional<Duration> patience) { patience_ = patience; }

  // How many bytes to ask for at once, to keep the link busy with only a short queue on it. So a
  // faster donor gives more, and little is on its way when the gradients need the link.
  size_t budget() const { return budget_; }

  // What FetchBytes has fetched since the last call, and how long that took.
  net::FlowTuner::Sample TakeSample() { return std::exchange(sample_, {}); }

 private:
  absl::Status Send(const Request& request);
  // Receives a frame's payload, which has at most `most` bytes, and exactly that many if `exact`.
  absl::Status Receive(size_t most, bool exact);
  absl::Status Damaged();
  absl::Status Broken(const absl::Status& why);
  Time Deadline() const { return patience_ ? Clock::now() + *patience_ : kNever; }

  const net::ConnectionKey key_;
  const net::Peer donor_;
  const net::Cancellation& cancellation_;
  std::optional<Duration> patience_;
  net::Connection connection_;
  uint64_t seed_ = 0;  // The checksum of the last request.
  std::string payload_;
  net::FlowTuner::Sample sample_;
  size_t budget_ = kBlockBytes;
  Duration round_trip_ = Duration::max();  // The shortest so far.
};

}  // namespace lightship::client
