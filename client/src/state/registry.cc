#include "client/src/state/registry.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "client/src/state/manifest.h"
#include "client/src/state/staging.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/collective.h"
#include "lib/collective/memory.h"

namespace lightship::client {
namespace {

absl::Status About(absl::string_view action, const std::string& name, const absl::Status& status) {
  if (status.ok()) return status;
  return base::Annotate(status, absl::StrCat("cannot ", action, " state ", base::Quoted(name)));
}

// Runs a user's callback, turning a throw into an error.
template <typename Callback>
auto Guarded(const Callback& callback) -> decltype(callback()) {
  try {
    return callback();
  } catch (const std::exception& error) {
    return absl::UnknownError("its callback threw: " + base::Printable(error.what(), 1000));
  } catch (...) {
    return absl::UnknownError("its callback threw something that is not a std::exception");
  }
}

// A plain tensor travels as a state with one unnamed tensor and nothing else.
bool IsPlain(const State& state) {
  return state.metadata.empty() && state.tensors.size() == 1 && state.tensors[0].name.empty();
}

std::string ShapeOf(const Tensor& tensor) {
  return absl::StrCat(tensor.count(), " x ", NameOf(tensor.type()));
}

}  // namespace

std::string PathOf(const std::string& state, const std::string& tensor) {
  if (tensor.empty()) return state;
  return absl::StrCat(state, "/", base::Printable(tensor, kMaxTensorNameBytes));
}

absl::StatusOr<State> CopyToHost(const State& state) {
  ASSIGN_OR_RETURN(State copy, Stage(LayoutOf(state)));
  copy.metadata = state.metadata;
  for (size_t i = 0; i < state.tensors.size(); ++i) {
    RETURN_IF_ERROR(collective::CopyBytes(copy.tensors[i].tensor, state.tensors[i].tensor));
  }
  return copy;
}

absl::Status StateRegistry::Add(std::string name, Tensor tensor, StateOptions options) {
  RETURN_IF_ERROR(About("register", name, collective::Validate(tensor)));
  return Insert(std::move(name), {.tensor = tensor, .options = options});
}

absl::Status StateRegistry::Add(std::string name, SaveState save, LoadState load,
                                StateOptions options) {
  Describe described;
  if (save) described = [save = std::move(save)](Use, StateTraits&) { return save(); };
  return AddDescribed(std::move(name), std::move(described), std::move(load), options);
}

absl::Status StateRegistry::AddDescribed(std::string name, Describe save, LoadState load,
                                         StateOptions options) {
  if (!save || !load) {
    return About("register", name,
                 absl::InvalidArgumentError("give both a save and a load callback"));
  }
  return Insert(std::move(name),
                {.save = std::move(save), .load = std::move(load), .options = options});
}

absl::Status StateRegistry::Insert(std::string name, Entry entry) {
  RETURN_IF_ERROR(CheckStateName(name));
  if (entries_.contains(name)) {
    return About("register", name, absl::AlreadyExistsError("the name is in use; choose another"));
  }
  if (entries_.size() == kMaxStates) {
    return About("register", name,
                 absl::InvalidArgumentError(absl::StrCat(
                     "the limit is ", kMaxStates, " names; save many tensors from one callback")));
  }
  entries_.emplace(std::move(name), std::move(entry));
  return absl::OkStatus();
}

absl::StatusOr<State> StateRegistry::SaveOne(const Entry& entry, Use use, StateTraits& traits) {
  State state = {.tensors = {{"", entry.tensor}}};
  if (entry.save) {
    ASSIGN_OR_RETURN(state, Guarded([&] { return entry.save(use, traits); }));
  }
  for (auto& [part, tensor] : state.tensors) {
    absl::Status valid = collective::Validate(tensor);
    if (valid.ok() && entry.save) valid = collective::CheckDevice(tensor);
    if (!valid.ok()) return base::Annotate(valid, base::Quoted(part));
    ASSIGN_OR_RETURN(tensor, collective::AsOfNow(tensor));
  }
  return state;
}

absl::StatusOr<SavedState> StateRegistry::Save(Use use) const {
  *saving_ = true;
  const absl::Cleanup done = [this] { *saving_ = false; };
  SavedState saved;
  const bool per_replica = use != Use::kServeReplicated && use != Use::kAudit;
  for (const auto& [name, entry] : entries_) {
    StateTraits& traits =
        saved.traits.emplace_back(StateTraits{.replicated = entry.options.replicated,
                                              .plain = !entry.save,
                                              .loads_only_itself = !entry.save});
    absl::StatusOr<State> state = State();
    if (traits.replicated || per_replica) state = SaveOne(entry, use, traits);
    if (!state.ok() && use == Use::kReceive && !traits.plain) state = State();
    RETURN_IF_ERROR(About("save", name, state.status()));
    traits.tensors.resize(state->tensors.size());
    for (TensorTraits& tensor : traits.tensors) tensor.frozen |= entry.options.frozen;
    saved.snapshot.emplace_hint(saved.snapshot.end(), name, *std::move(state));
  }
  if (use == Use::kAudit || use == Use::kReceive) return saved;
  RETURN_IF_ERROR(ContentBytes(ManifestOf(saved.snapshot)).status());
  for (auto& [name, state] : saved.snapshot) {
    const bool on_gpu =
        std::ranges::any_of(state.tensors, collective::OnGpu, &State::Entry::tensor);
    const bool may_change = per_replica && !entries_.at(name).options.replicated;
    if (!may_change && !(on_gpu && use == Use::kStream)) continue;
    absl::StatusOr<State> copy = CopyToHost(state);
    RETURN_IF_ERROR(About("save", name, copy.status()));
    state = *std::move(copy);
  }
  return saved;
}

absl::Status StateRegistry::CheckFit(const Snapshot& snapshot, bool per_replica) const {
  std::vector<std::string> faults;
  for (const auto& [name, entry] : entries_) {
    const auto theirs = snapshot.find(name);
    if (theirs == snapshot.end()) {
      faults.push_back(base::Quoted(name) + " is registered here but not on the peer");
    } else if (!entry.load && (per_replica || entry.options.replicated)) {
      const State& state = theirs->second;
      const std::string here = ShapeOf(entry.tensor);
      const std::string there =
          IsPlain(state) ? ShapeOf(state.tensors[0].tensor) : "saved by a callback";
      if (here == there) continue;
      faults.push_back(
          absl::StrCat(base::Quoted(name), " is ", here, " here but ", there, " on the peer"));
    }
  }
  for (const auto& [name, state] : snapshot) {
    if (entries_.contains(name)) continue;
    faults.push_back(base::Quoted(name) + " is registered on the peer but not here");
  }
  if (faults.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the peer's state does not fit this rank: ", base::ListOf(faults),
                   "; register the same state, with the same shapes, on every replica"));
}

absl::Status StateRegistry::Load(const std::string& name, const State& state) const {
  const Entry& entry = entries_.at(name);
  if (entry.load) return About("load", name, Guarded([&] { return entry.load(state); }));
  const Tensor& tensor = state.tensors[0].tensor;
  if (tensor.data() == entry.tensor.data()) return absl::OkStatus();
  return About("load", name, collective::CopyBytes(entry.tensor, tensor));
}

absl::Status StateRegistry::Install(const Snapshot& snapshot) const {
  RETURN_IF_ERROR(CheckFit(snapshot));
  // Load callbacks go first, so that one that rejects the state leaves the plain tensors unchanged.
  for (const bool plain : {false, true}) {
    for (const auto& [name, state] : snapshot) {
      if (!entries_.at(name).load == plain) RETURN_IF_ERROR(Load(name, state));
    }
  }
  return absl::OkStatus();
}

}  // namespace lightship::client
