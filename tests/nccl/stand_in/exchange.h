#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/collective/cuda/abi.h"

namespace lightship::stand_in {

struct NcclCall {
  enum class Kind : int { kAllreduce, kReduceScatter, kAllgather, kBroadcast };

  uint64_t input_bytes = 0;
  Kind kind = Kind::kAllreduce;
  collective::cuda::NcclType type{};
  collective::cuda::NcclOp op{};
  int root = 0;

  friend bool operator==(const NcclCall&, const NcclCall&) = default;
};

size_t SizeOf(collective::cuda::NcclType type);

// A communicator's data plane: local sockets from every rank to rank 0, which does the arithmetic.
// Its waits end once `aborted` is set.
class Exchange {
 public:
  // Listens in this process, which must then be rank 0.
  static collective::cuda::NcclId MakeId();

  Exchange(int rank, int size, const std::atomic<bool>& aborted)
      : rank_(rank), size_(size), aborted_(aborted) {}

  // False if aborted or refused. `gpu` must differ between the ranks, or else this sets
  // `duplicate`.
  bool Connect(const collective::cuda::NcclId& id, uint64_t gpu, bool& duplicate);

  // The whole result, or nothing after an abort here, the loss of a peer, or calls that differ.
  std::optional<std::vector<std::byte>> Run(const NcclCall& call, const std::byte* input);

  // One message to or from a peer, over a socket of that pair's own. False as for Run.
  bool Send(int peer, const std::byte* data, uint64_t bytes);
  bool Receive(int peer, std::byte* data, uint64_t bytes);

  // Peers then see this rank as lost.
  void HangUp();
  // With `wait`, not before the peers have hung up too.
  void Close(bool wait);

 private:
  bool Await(int socket, short event) const;
  bool Move(int socket, short direction, void* data, size_t bytes) const;

  const int rank_;
  const int size_;
  const std::atomic<bool>& aborted_;
  std::vector<int> links_;  // On rank 0 to each of the others in order, and on those to rank 0.
  std::string name_;        // With a rank's number, that of its listener for messages.
  int listener_ = -1;
  std::map<int, int> to_;
  std::map<int, int> from_;
};

}  // namespace lightship::stand_in
