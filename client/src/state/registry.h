#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lightship/state.h"

namespace lightship::client {

// All of a rank's state at one moment, by registered name.
using Snapshot = std::map<std::string, State>;

struct NamedHash {
  std::string name;
  uint64_t hash = 0;
};

// What a rank has registered for healing. For the training thread only.
class StateRegistry {
 public:
  // A name is 1 to 256 bytes of printable UTF-8. InvalidArgument for a bad name, tensor or
  // callback. AlreadyExists for a name in use.
  absl::Status Add(std::string name, Tensor tensor, StateOptions options);
  // `save_for_hash`, if given, stands in for `save` in Hash.
  absl::Status Add(std::string name, SaveState save, LoadState load, StateOptions options,
                   SaveState save_for_hash = {});

  // Takes a snapshot. It points at replicated state that is in host memory, and holds a host copy
  // of all other state.
  absl::StatusOr<Snapshot> Capture() const;

  // Installs a peer's state. If its names, or the types or counts of plain tensors, are not those
  // registered here, changes nothing and returns FailedPrecondition, naming both sides. After any
  // error from a load callback the state may be half installed.
  absl::Status Install(const Snapshot& snapshot) const;

  // One hash for each replicated tensor and each metadata string, in a fixed order. They are named
  // "weights" for a plain tensor, or "optimizer/exp_avg" and "optimizer (metadata)".
  absl::StatusOr<std::vector<NamedHash>> Hash() const;

 private:
  struct Entry {
    Tensor tensor;  // Used when there are no callbacks.
    SaveState save;
    LoadState load;
    StateOptions options;
    SaveState save_for_hash;
  };

  absl::Status Insert(std::string name, Entry entry);
  absl::Status CheckFit(const Snapshot& snapshot) const;
  static absl::StatusOr<State> Save(const std::string& name, const Entry& entry);

  std::map<std::string, Entry> entries_;
};

}  // namespace lightship::client
