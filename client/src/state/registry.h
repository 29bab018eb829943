#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lightship/state.h"

namespace lightship::client {

// All of a rank's state at one moment, by registered name.
using Snapshot = std::map<std::string, State>;

// What a rank knows of its own state, which no peer is told.
struct TensorTraits {
  bool frozen = false;     // As in StateOptions. It must be the same on all replicas.
  bool read_only = false;  // Its memory must not be written.
  // If known, the parameter that the tensor is, or that it is an optimizer's state for.
  std::string parameter = {};
};
struct StateTraits {
  bool replicated = true;
  bool plain = false;  // It was registered as a tensor, without callbacks.
  // Its load callback only copies each tensor into place, so it can take the memory that was saved.
  bool loads_in_place = false;
  // Its load callback sets what was saved and does nothing else, so it may be skipped if all is
  // equal.
  bool loads_only_itself = false;
  bool loads_from_gpu = false;  // Its load callback takes tensors on a GPU too.
  std::vector<TensorTraits> tensors = {};
};

struct SavedState {
  Snapshot snapshot;
  std::vector<StateTraits> traits;  // For each state, in the snapshot's order.
};

// Names a tensor of a state for a person, as in "optimizer/exp_avg".
std::string PathOf(const std::string& state, const std::string& tensor);

// Copies a state into host memory.
absl::StatusOr<State> CopyToHost(const State& state);

// What a rank has registered for healing. For the training thread only.
class StateRegistry {
 public:
  enum class Use : uint8_t {
    kServeAll,  // Per-replica state is copied, since the step may change it.
    kStream,    // The same, with all in host memory, for a peer that may be of the first release.
    kServeReplicated,  // Per-replica state is left empty, and the same goes for an audit.
    kAudit,
    kReceive,  // State that cannot be saved is left empty, since it is about to be replaced.
  };

  // A save callback that may also fill in what it knows of the traits.
  using Describe = std::function<absl::StatusOr<State>(Use use, StateTraits& traits)>;

  // A name is 1 to 256 bytes of printable UTF-8. InvalidArgument for a bad name, tensor or
  // callback. AlreadyExists for a name in use.
  absl::Status Add(std::string name, Tensor tensor, StateOptions options);
  absl::Status Add(std::string name, SaveState save, LoadState load, StateOptions options);
  absl::Status AddDescribed(std::string name, Describe save, LoadState load, StateOptions options);

  // Points at the state where it is. A tensor on a GPU is as the work queued so far leaves it.
  absl::StatusOr<SavedState> Save(Use use) const;
  // Whether a Save is running. Any thread may ask.
  bool saving() const { return *saving_; }

  // FailedPrecondition, naming both sides, unless a peer's state has the names that are registered
  // here, and the same types and counts for plain tensors. Without `per_replica`, only the names of
  // that state count.
  absl::Status CheckFit(const Snapshot& snapshot, bool per_replica = true) const;

  // Loads one state that fits, from memory that its traits allow.
  absl::Status Load(const std::string& name, const State& state) const;

  // Checks and loads all of a peer's state. If it does not fit, nothing changes. After an error
  // from a load callback the state may be half installed.
  absl::Status Install(const Snapshot& snapshot) const;

 private:
  struct Entry {
    Tensor tensor;  // Used when there are no callbacks.
    Describe save;
    LoadState load;
    StateOptions options;
  };

  absl::Status Insert(std::string name, Entry entry);
  static absl::StatusOr<State> SaveOne(const Entry& entry, Use use, StateTraits& traits);

  std::map<std::string, Entry> entries_;
  // It is apart, so that a registry can be moved.
  std::unique_ptr<std::atomic<bool>> saving_ = std::make_unique<std::atomic<bool>>(false);
};

}  // namespace lightship::client
