#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lightship/manager.h"
#include "lightship/process_group.h"
#include "lightship/tensor.h"

namespace lightship {

// The type in which gradients travel and are summed.
//
// kInt8 and kInt4 are for slow links. Each block of 128 values has a scale, and sums are in fp32.
// All replicas get the same bits, and NaN and infinity stay in their places. What a rank's rounding
// loses of a gradient is added to it in its next committed step, for which the rank keeps two fp32
// copies of the gradients in host memory. Gradients on a GPU go through the host, and not by NCCL.
enum class WireFormat : uint8_t {
  kWiden,     // fp16 and bf16 as fp32, the others as they are.
  kNative,    // Each as it is.
  kCompress,  // fp32 as bf16, the others as they are.
  kInt8,      // fp16, bf16 and fp32 in 8 bits each, and fp64 as it is.
  kInt4,      // The same in 4 bits.
};

// How a GradientSync reduces. A bad value fails every Commit with InvalidArgument.
struct GradientSyncOptions {
  // kAverage divides the sum of the gradients by the sum of the weights. kSum leaves the sum. The
  // others are refused.
  ReduceOp op = ReduceOp::kAverage;
  // Divides before summing and multiplies afterwards, to keep a 16-bit sum in range. Finite and
  // positive.
  double predivide = 1;
  // Gradients of one type and device share a collective until it has this many bytes. Not 0.
  size_t bucket_bytes = size_t{25} << 20;
  WireFormat wire = WireFormat::kWiden;
};

// For one gradient, in GradientSync::Add.
struct GradientOptions {
  // In a replica of several ranks: false if each has the whole of this gradient and not a shard of
  // it, so that a norm counts it once.
  bool sharded = true;
};

// Reduces gradients across replicas once per step, and commits. If a peer fails, it reduces again
// without the batches being computed again.
//
//   GradientSync sync(*manager);
//   sync.Add("weights", Tensor(gradients));
//   while (manager->StartStep(1000).value()) {
//     Zero(gradients);
//     for (int64_t batch : sync.batches()) AddGradients(batch, gradients);
//     if (sync.Commit().value()) Apply(gradients, weights);
//   }
//
// A Manager takes one at a time, and must outlive it. Ready may be called from any thread; the
// rest is for the training thread. A mistake in a call that returns nothing vetoes the step, and
// Commit returns it.
//
// Gradients may be on the host, on one GPU, or both. Ready and Commit come after the work that is
// queued on a gradient's stream, and when Commit or ClipNorm returns the GPU has the result. Ready
// launches NCCL's kernel itself, so the ranks of a replica must call it at the same points among
// their other uses of NCCL. It blocks while a communicator is being set up, and never for the GPU.
class GradientSync {
 public:
  explicit GradientSync(Manager& manager, GradientSyncOptions options = {});
  GradientSync(const GradientSync&) = delete;
  GradientSync& operator=(const GradientSync&) = delete;
  // Waits for running reductions. A step that has launched one and not committed is vetoed.
  ~GradientSync();

  // Declares a gradient of type fp16, bf16, fp32 or fp64, whose memory must outlive this object.
  // Add them in the order in which they become ready. All replicas must have the same list by the
  // time they reduce; one that differs from the primary gets an error that names the difference.
  // Allowed until the step's first Ready.
  void Add(std::string name, Tensor gradient, GradientOptions options = {});

  // The same for a gradient whose memory moves. In every step it needs a Rebind before its Ready or
  // Unused, and before Commit.
  void Add(std::string name, size_t count, DataType type, GradientOptions options = {},
           Device device = {});

  // Points a gradient at other memory of the same count, type and device. For one added without
  // memory, that need only live until Commit has returned and the norms are taken.
  void Rebind(const std::string& name, Tensor gradient);

  // Empties the list, so that another can be added. A gradient that comes back with the same name,
  // count and type still has what was kept for it. Allowed when Add is.
  void Clear();

  // Allocates the buckets now, and not at the first Ready. Call it after the last Add and before
  // the first forward pass, if a caching allocator will have taken the GPU's memory by then.
  absl::Status Reserve();

  // The batches to compute now: this replica's share, less those whose gradients have been kept.
  // If there are none, the contents of the gradients are ignored.
  std::vector<int64_t> batches();

  // Says that a gradient holds its sum over batches(), and will not be touched before Commit
  // returns. Its reduction can then overlap the rest of the backward pass. Optional: Commit takes
  // whatever is left.
  void Ready(const std::string& name);

  // In place of Ready: no batch produced this gradient, so its contents are ignored.
  void Unused(const std::string& name);

  // Adds to this replica's weight, such as a count of tokens. The ranks of a replica add up. If
  // none of them calls it, the weight is the number of batches, or 1 if batches() was not called.
  void AddWeight(double weight);

  // In place of Manager::ShouldCommit, with the same errors. Blocks until the step is decided.
  //
  // True: the gradients hold the result; apply it. False: they have been zeroed; go back to
  // StartStep, after which batches() lists what is missing. That happens on all replicas alike,
  // after a veto or when global_batches leaves batches to be made up, and on a replica that was
  // itself dropped or just healed. A failed collective of the trainer's own counts as a veto, since
  // the gradients may depend on it.
  absl::StatusOr<bool> Commit();
  // The same, but it does not wait for the GPU to write the result. Only later work on the CUDA
  // stream `stream`, and on the gradients' own streams, comes after that.
  absl::StatusOr<bool> CommitOnStream(void* stream);

  // After a commit: whether any replica produced this gradient. If none did, it holds zeros, and
  // an optimizer with momentum or decay should skip it.
  bool used(const std::string& name) const;

  // After a commit: the p-norm of all the gradients, over the whole replica. p is positive, or
  // infinity for the largest magnitude. All ranks of the replica must call it alike, and get the
  // same number.
  absl::StatusOr<double> Norm(double p = 2);

  // Scales the gradients down so that Norm(p) is at most `max_norm`, and returns the norm as it
  // was before. If that is not finite, they are left as they are.
  absl::StatusOr<double> ClipNorm(double max_norm, double p = 2);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lightship
