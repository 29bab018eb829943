#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/state/chunk_source.h"
#include "client/src/state/registry.h"
#include "client/src/state/sweep.h"
#include "lib/base/mutex.h"

namespace lightship::client {

// A donor's state as it arrives at a joiner. Each chunk is either found in the joiner's own state,
// or written. Threads may do that side by side for different chunks.
class Arrival final : public ChunkSource {
 public:
  enum class Way : uint8_t {
    // The joiner's own state is untouched until Install, so it survives a heal that fails.
    kStaged,
    // The joiner's own state is of no step, and is overwritten wherever it has the right shape.
    kInPlace,
    // The same, but tensors that cannot be overwritten are left out, and nothing is installed.
    kOnlyInPlace,
  };
  enum class Scope : uint8_t {
    kPerReplica,
    kReplicated,
    // Replicated tensors whose own memory is also that of one which is overwritten. They need not
    // be equal on the donor, and can be compared only once that one is done.
    kSharingMemory,
  };
  // All has arrived, or a rolling heal is in one of its rounds.
  enum class Occasion : uint8_t { kWhole, kFirstRound, kLaterRound };

  // `outline` must fit the registry that `own` was saved from. With kStaged this takes over what an
  // `earlier` staged heal has fetched, if the tensors are still the same in shape. That one may be
  // null, and nothing else may use it any more. No page of a staged copy is touched yet. Tensors
  // that the outline has on a GPU are staged there, as far as there is room.
  static absl::StatusOr<std::shared_ptr<Arrival>> Prepare(Snapshot outline, SavedState own, Way way,
                                                          std::shared_ptr<Arrival> earlier);
  Arrival(Snapshot outline, SavedState own, Way way);

  std::vector<Strand> Strands(Scope scope) const;
  // The host memory that the heal takes whatever differs.
  uint64_t CertainNeed() const;
  // The tensors that take host memory only where they differ.
  std::vector<Strand> StagedWhereDifferent() const;

  // Whether the joiner has any bytes for the chunk, which Parts then gives.
  bool HasBytes(const Chunk& chunk) const;
  std::vector<Tensor> Parts(const Chunk& chunk) const override;
  // Each settles a chunk. The first is for one whose bytes were found equal to the donor's.
  absl::Status Keep(const Chunk& chunk);
  absl::Status Write(const Chunk& chunk, std::span<const std::byte> bytes);
  // Write in two steps, for a caller that puts the bytes there itself.
  Tensor Destination(const Chunk& chunk) const;
  void NoteWritten(const Chunk& chunk);
  // Whether the bytes of a strand go to a GPU.
  bool OnGpu(const Strand& strand) const;

  // With kStaged, for passing the state on.
  bool Await(const Chunk& chunk) const override;
  void Interrupt() override;

  // Makes what has arrived the joiner's state. After an error the state may be half installed.
  //
  // With kInPlace, replicated state in which nothing differs is loaded only with kWhole, and only
  // if its callback may do more than set it. Tensors that have not arrived stay as they were, or
  // are zero. kLaterRound leaves per-replica state alone.
  absl::Status Install(const StateRegistry& registry, Occasion occasion);

  // The names of the replicated tensors that have been written to.
  std::vector<std::string> Written() const;

 private:
  // One of the donor's tensors, and where its bytes go.
  struct Slot {
    enum class Mode : uint8_t {
      kLeftOut,
      kOverwrite,  // Straight into `own`.
      kPatch,      // What differs is staged, and then copied into `own`.
      kCopy,       // All is staged, from `own` where that is equal.
    };

    Mode mode = Mode::kLeftOut;
    uint64_t bytes = 0;
    std::optional<Tensor> own;  // The joiner's tensor of the same name and shape.
    bool shares_memory = false;
    std::string parameter;
    bool may_stage_on_gpu = false;
    Tensor staged;
    std::shared_ptr<void> gpu_memory;  // Set if `staged` is on a GPU.
    // For each block, with kPatch and kCopy. A byte each, so that threads can share the lists.
    std::vector<uint8_t> is_staged;
    std::vector<uint8_t> is_settled;  // Guarded by the mutex, as is the next.
    bool written = false;
  };

  using Place = std::pair<size_t, size_t>;  // A state, and one of its own tensors.

  const Slot& SlotOf(const Chunk& chunk) const { return slots_[chunk.state][chunk.tensor]; }
  Slot& SlotOf(const Chunk& chunk) { return slots_[chunk.state][chunk.tensor]; }
  std::vector<Slot> SlotsFor(const State& theirs, size_t index, const State& ours,
                             const std::set<Place>& sharing, bool may_be_changed) const;
  std::set<Place> FindSharing() const;
  absl::Status AllocateStaging(Arrival* earlier);
  absl::Status StageOnGpu();
  void Settle(const Chunk& chunk, bool written);
  bool Differs(size_t index, const std::string& name) const;
  bool CanLoadOwn(size_t index, const std::string& name, const Tensor& own) const;
  absl::StatusOr<State> Assemble(size_t index, const std::string& name);

  const SavedState own_;
  const Way way_;
  Snapshot staging_;
  std::vector<std::vector<Slot>> slots_;  // By state and tensor.

  mutable base::Mutex mutex_;
  mutable base::CondVar settled_;
  bool interrupted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::client
