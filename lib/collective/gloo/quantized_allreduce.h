#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "lib/collective/backend.h"
#include "lib/collective/gloo/transport.h"

namespace lightship::collective {

// An allreduce whose values travel as the blocks of quantization.h.
//
// Each rank owns one part of the tensor. It gets the others' terms for that part, sums them in
// fp32, and rounds the sum. Those bytes go back the way that the terms came, and every rank decodes
// them, the owner too. So each rank rounds each value once, and a term is rounded twice in all,
// where a ring would round it again at every hop.
//
// In a group of over 32, a rank knows only the peers a power of two away. There the terms go up a
// binomial tree, and are summed on the way. Above its first two levels, which carry three quarters
// of the messages, codes are twice as wide. That keeps the error where it is in a small group.
class QuantizedAllreduce {
 public:
  // The arguments must outlive it.
  QuantizedAllreduce(Transport& transport, const GroupSpec& spec);

  // These throw as the transport does. Run would make its connections one by one.
  void Connect();
  void Run(const Collective& collective, double divisor);

 private:
  // One range of values on one edge of a tree. Every rank is at both ends of such an edge, but for
  // different parts: it is the child for `upper` and the parent for `lower`.
  struct Edge {
    int hop = 0;   // How far above the child the parent is.
    int bits = 0;  // Of the terms.
    struct End {
      size_t offset = 0;  // Of the values, within the piece.
      size_t count = 0;
      std::span<std::byte> term;
      Completions arrived;
      bool taken = false;
    } upper, lower;
  };
  // For one level of the trees, the edges of each chunk of a part.
  using Level = std::vector<std::vector<Edge>>;

  void Plan(size_t count, int bits);
  Edge::End Chunk(int distance, size_t chunk, size_t count) const;
  size_t Lead(int bits) const;
  bool Arrives(Edge::End& end);
  void PostReceives(int bits);
  void Round(std::span<std::byte> blocks, const Edge::End& chunk, int bits);
  void SendTerms(std::vector<Edge>& edges);
  void AddTerms(std::vector<Edge>& edges);
  void SendResults(const std::vector<Edge>& edges, int bits);
  bool ReducePiece(const Tensor& piece, int bits, double divisor);
  std::span<std::byte> ResultOf(const Edge::End& range, int bits);
  void Send(int distance, std::span<std::byte> bytes);

  Transport& transport_;
  const GroupSpec& spec_;
  // These are of the piece in progress.
  Feedback* feedback_ = nullptr;
  size_t start_ = 0;  // Within the tensor.
  std::span<float> sums_;
  std::vector<Level> levels_;
  Completions sent_;
  size_t sending_ = 0;
  // Memory that is kept from one collective to the next.
  std::vector<std::byte> terms_;
  std::vector<std::byte> results_;
  std::vector<float> widened_;
  std::vector<float> decoded_;
};

}  // namespace lightship::collective
