#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/collective/memory.h"
#include "lightship/gradient_sync.h"
#include "lightship/tensor.h"

namespace lightship::client {

// The gradients, and one buffer for each group of them that is reduced together.
//
// The caller's tensors keep the local gradients until the commit, so a retry just packs them again.
// If the caller has more batches to compute first, Keep moves them into the buffers, which are idle
// then. On a GPU the methods only queue their work, and Finish waits for it.
class Buckets {
 public:
  enum class Mark : uint8_t { kOpen, kReady, kUnused };

  struct Gradient {
    std::string name;
    Tensor tensor;
    GradientOptions options;
    bool moves = false;  // `tensor` is null at the start of each pass.
    Mark mark = Mark::kOpen;
    bool present = false;  // Set by Gather if `tensor` holds a local gradient.

    size_t bucket = 0;
    size_t offset = 0;  // In elements.
    // The gradient from an earlier attempt, if `kept_buffer` is set. That keeps its memory alive
    // even if the layout changes.
    Tensor kept;
    std::shared_ptr<void> kept_buffer;
  };

  explicit Buckets(const GradientSyncOptions& options) : options_(options) {}

  absl::Status Add(std::string name, Tensor tensor, GradientOptions options, bool moves = false);
  void Clear();
  absl::Status Rebind(const std::string& name, Tensor tensor);
  // Checks, after a pass's calls to Rebind, that every gradient has memory and that none overlap.
  absl::Status CheckMemory();

  // Lays out the buckets after an Add. They are in the order in which they should fill up.
  absl::Status Build();

  // Describes the layout, with one line for the options and one for each gradient. Equal layouts
  // give equal text.
  std::string Describe() const;

  size_t size() const { return buckets_.size(); }
  bool on_gpu(size_t bucket) const { return buckets_[bucket].device.kind == Device::Kind::kCuda; }
  // The bits to which the bucket's values are rounded on the way, or 0.
  int bits(size_t bucket) const { return BitsFor(buckets_[bucket].type); }
  // The positions of its gradients in gradients().
  const std::vector<size_t>& members(size_t bucket) const { return buckets_[bucket].gradients; }
  const std::vector<Gradient>& gradients() const { return gradients_; }
  const Gradient* Find(const std::string& name) const;

  // Starts an attempt's backward pass.
  void ClearMarks();
  // Each gradient is marked at most once in a pass.
  absl::Status SetMark(const std::string& name, Mark mark);
  bool full(size_t bucket) const { return buckets_[bucket].open == 0; }

  // Adds what was kept to what has been computed since, in the caller's tensors. With `computed`
  // false their contents are ignored. Call it once for each bucket in a pass, before Pack.
  void Gather(size_t bucket, bool computed);

  // Fills the bucket's buffer, and returns it.
  Tensor Pack(size_t bucket);

  // Moves the reduced gradients to the caller's tensors, divided by `divisor`. `uses` is
  // positive for each that some replica produced, and the others are zeroed.
  void Unpack(double divisor, std::span<const double> uses);

  // Moves the local gradients into the buffers. No reduction may be running.
  void Keep();
  void DiscardKept();
  void ZeroGradients();

  // Blocks until the GPU has done what was queued, and takes the first error since the last call.
  absl::Status Finish() { return arithmetic_.Finish(); }
  absl::Status FinishOnStreams(void* stream) { return arithmetic_.FinishOnStreams(stream); }

 private:
  struct Bucket {
    DataType type = DataType::kFloat32;
    Device device;
    size_t count = 0;
    std::vector<size_t> gradients;  // Positions in `gradients_`.
    size_t open = 0;                // How many of them have no mark yet.
    collective::Allocation buffer;
  };

  absl::Status CheckOverlap() const;
  int BitsFor(DataType type) const;
  DataType WireType(DataType type) const;
  static Tensor Contents(const Bucket& bucket, DataType type);
  Tensor Slot(const Gradient& gradient, DataType type) const;

  GradientSyncOptions options_;
  collective::Arithmetic arithmetic_;
  std::vector<Gradient> gradients_;
  std::unordered_map<std::string, size_t> by_name_;
  std::vector<Bucket> buckets_;
  bool built_ = true;
  bool moved_ = false;  // Rebind has been called since the last CheckMemory.
  // The gradients that had something kept when Clear removed them. Add can restore that until
  // Build.
  std::unordered_map<std::string, Gradient> cleared_;
};

}  // namespace lightship::client
