#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "lib/collective/backend.h"
#include "lib/collective/gloo/context.h"
#include "lib/collective/gloo/quantized_allreduce.h"
#include "lib/collective/gloo/transport.h"

namespace lightship::collective {

// Runs the collectives of a group of two or more, on the calling thread.
//
// Every collective opens with the same pattern of messages, that of a dissemination barrier: in
// round k, each rank sends to the one 2^k above it. So ranks in different calls always meet each
// other's frames, and a rank that gets through knows that all made the call that it did. A small
// tensor travels in those very messages; a large one follows them, round a ring or down a tree.
class GlooAlgorithms {
 public:
  // The arguments must outlive it.
  GlooAlgorithms(net::DataPort& data_port, const GroupSpec& spec,
                 const net::Cancellation& cancellation);

  // Makes this rank's side of the connections that Run would make. Throws as that does.
  void Connect();

  // Throws TransportError, std::bad_alloc or whatever Gloo does, and is of no use after that.
  void Run(const Collective& collective, CallPosition position);

  // For a collective whose data travels by NCCL: blocks until all ranks have made the same call,
  // and returns the divisor for its sum. Throws as Run does.
  double Rendezvous(const Collective& collective, CallPosition position);

 private:
  // Memory that is kept from one collective to the next.
  class Scratch {
   public:
    // Valid until the next call.
    Tensor Get(size_t count, DataType type);

   private:
    std::vector<std::byte> bytes_;
  };

  // One segment on its way round the reduce-scatter's ring.
  struct Segment {
    Tensor outgoing;
    Tensor incoming;
    size_t offset = 0;  // Within each rank's part.
    Completions sent;
    Completions received;
  };

  void RunSmall(const Collective& collective);
  void RunLarge(const Collective& collective);

  void Gather(const Tensor& input, double weight);
  Tensor GatheredFrom(int rank, const Tensor& like) const;
  std::byte* BlockOf(int rank) const;
  void ReduceGathered(const Collective& collective, size_t offset);
  double Divisor(const Collective& collective) const;

  void RingAllreduce(const Collective& collective);
  void RingReduceScatter(const Collective& collective);
  void AdvanceSegment(const Collective& collective, Segment& segment, int hop);
  void RingAllgather(const Collective& collective);
  void TreeBroadcast(const Collective& collective);

  void Contribute(const Tensor& to, const Tensor& input, ReduceOp op) const;
  bool contributing() const { return spec_.rank < spec_.contributors; }

  const GroupSpec& spec_;
  Transport transport_;
  std::shared_ptr<gloo::Context> context_;
  QuantizedAllreduce quantized_;
  Scratch gather_memory_;
  // One block for each rank, holding its weight and its input. This rank's comes first, then that
  // of the rank below it, and so on round the ring.
  Tensor gathered_;
  std::array<Scratch, 4> scratch_;
};

}  // namespace lightship::collective
