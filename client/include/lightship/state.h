#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lightship/tensor.h"

namespace lightship {

// One registered piece of state, in the form in which a heal carries it.
struct State {
  struct Entry {
    std::string name;
    Tensor tensor;
  };

  // Whatever is not a tensor, in an encoding of the caller's choice. Up to 64 MiB.
  std::string metadata = {};
  std::vector<Entry> tensors = {};
  // Keeps the tensors' memory alive, if nothing else does.
  std::shared_ptr<void> owner = {};
};

// Both run on the training thread, inside StartStep or GradientSync::Commit, and must use no
// collectives. A throw counts as an error.
//
// Saving need not copy: the tensors may be live memory, which must then stay unchanged until the
// step has its verdict. Equal state must save as equal bytes, because the audit compares them.
// Tensors may be on a GPU. A joiner saves too, to find out what it has already. With
// HealMode::kRolling it then writes the peers' bytes into those tensors, during the step.
using SaveState = std::function<absl::StatusOr<State>()>;
// Loading gets the whole of a peer's state, already checksummed, in host memory. To use its tensors
// after returning, keep a copy of `owner`.
//
// With HealMode::kRolling it may first be called with tensors that are stale or zero, and must not
// change other registered state. If the saved state had an `owner`, they may be the very tensors
// that were saved.
using LoadState = std::function<absl::Status(const State&)>;

// For one piece of state, in Manager::RegisterState.
struct StateOptions {
  // False for state that differs between replicas or that a forward pass changes, such as
  // batch-norm statistics. A donor serves it from a copy, and the audit leaves it out.
  bool replicated = true;
  // True for large state that no update changes, such as a pretrained base. An audit within a step
  // then reads a sixteenth of it. Heals, and audits between steps, still compare all of it.
  bool frozen = false;
};

}  // namespace lightship
