#include "client/src/state/registry.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/state/checksum.h"
#include "client/src/state/manifest.h"
#include "client/src/state/staging.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/collective.h"
#include "lib/collective/memory.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

absl::Status About(absl::string_view action, const std::string& name, const absl::Status& status) {
  if (status.ok()) return status;
  return base::Annotate(status, absl::StrCat("cannot ", action, " state ", base::Quoted(name)));
}

// Runs a user's callback, turning a throw into an error.
template <typename Callback, typename... Arguments>
auto Guarded(const Callback& callback, const Arguments&... arguments)
    -> decltype(callback(arguments...)) {
  try {
    return callback(arguments...);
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

bool NeedsCopy(const State& state, const StateOptions& options) {
  return !options.replicated ||
         std::ranges::any_of(state.tensors, collective::OnGpu, &State::Entry::tensor);
}

// Copies a state into host memory.
absl::StatusOr<State> CopyOf(const State& state) {
  ASSIGN_OR_RETURN(State copy, Stage(LayoutOf(state)));
  copy.metadata = state.metadata;
  for (size_t i = 0; i < state.tensors.size(); ++i) {
    RETURN_IF_ERROR(collective::CopyBytes(copy.tensors[i].tensor, state.tensors[i].tensor));
  }
  return copy;
}

// The seed tells apart equal bytes of different types. The device makes no difference.
absl::StatusOr<NamedHash> HashOf(std::string name, const Tensor& tensor) {
  const auto seed = static_cast<uint64_t>(tensor.type());
  if (!collective::OnGpu(tensor))
    return NamedHash{std::move(name), ChecksumOf(MemoryOf(tensor), seed)};
  Checksum checksum(seed);
  RETURN_IF_ERROR(
      About("hash", name, collective::ReadBytes(tensor, [&](auto piece) { checksum.Add(piece); })));
  return NamedHash{std::move(name), checksum.value()};
}

}  // namespace

absl::Status StateRegistry::Add(std::string name, Tensor tensor, StateOptions options) {
  RETURN_IF_ERROR(About("register", name, collective::Validate(tensor)));
  return Insert(std::move(name), {.tensor = tensor, .options = options});
}

absl::Status StateRegistry::Add(std::string name, SaveState save, LoadState load,
                                StateOptions options, SaveState save_for_hash) {
  if (!save || !load) {
    return About("register", name,
                 absl::InvalidArgumentError("give both a save and a load callback"));
  }
  return Insert(std::move(name), {.save = std::move(save),
                                  .load = std::move(load),
                                  .options = options,
                                  .save_for_hash = std::move(save_for_hash)});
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

absl::StatusOr<State> StateRegistry::Save(const std::string& name, const Entry& entry) {
  if (!entry.save) return State{.tensors = {{"", entry.tensor}}};
  absl::StatusOr<State> state = Guarded(entry.save);
  RETURN_IF_ERROR(About("save", name, state.status()));
  for (const auto& [part, tensor] : state->tensors) {
    absl::Status valid = collective::Validate(tensor);
    if (valid.ok()) valid = collective::CheckDevice(tensor);
    if (!valid.ok()) return About("save", name, base::Annotate(valid, base::Quoted(part)));
  }
  return state;
}

absl::StatusOr<Snapshot> StateRegistry::Capture() const {
  Snapshot snapshot;
  for (const auto& [name, entry] : entries_) {
    ASSIGN_OR_RETURN(snapshot[name], Save(name, entry));
  }
  RETURN_IF_ERROR(ContentBytes(ManifestOf(snapshot)).status());
  for (auto& [name, state] : snapshot) {
    if (!NeedsCopy(state, entries_.at(name).options)) continue;
    absl::StatusOr<State> copy = CopyOf(state);
    RETURN_IF_ERROR(About("save", name, copy.status()));
    state = *std::move(copy);
  }
  return snapshot;
}

absl::Status StateRegistry::CheckFit(const Snapshot& snapshot) const {
  std::vector<std::string> faults;
  for (const auto& [name, entry] : entries_) {
    const auto theirs = snapshot.find(name);
    if (theirs == snapshot.end()) {
      faults.push_back(base::Quoted(name) + " is registered here but not on the peer");
    } else if (!entry.load) {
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

absl::Status StateRegistry::Install(const Snapshot& snapshot) const {
  RETURN_IF_ERROR(CheckFit(snapshot));
  // Load callbacks go first, so that one that rejects the state leaves the plain tensors unchanged.
  for (const auto& [name, state] : snapshot) {
    const Entry& entry = entries_.at(name);
    if (entry.load) RETURN_IF_ERROR(About("load", name, Guarded(entry.load, state)));
  }
  for (const auto& [name, state] : snapshot) {
    const Entry& entry = entries_.at(name);
    if (entry.load) continue;
    RETURN_IF_ERROR(
        About("load", name, collective::CopyBytes(entry.tensor, state.tensors[0].tensor)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<NamedHash>> StateRegistry::Hash() const {
  std::vector<NamedHash> hashes;
  for (const auto& [name, entry] : entries_) {
    if (!entry.options.replicated) continue;
    if (!entry.save) {
      ASSIGN_OR_RETURN(hashes.emplace_back(), HashOf(name, entry.tensor));
      continue;
    }
    ASSIGN_OR_RETURN(State state,
                     Save(name, entry.save_for_hash ? Entry{.save = entry.save_for_hash} : entry));
    // A callback that walks a hash table may list the same tensors in another order on each rank.
    std::ranges::stable_sort(state.tensors, {}, &State::Entry::name);
    for (const auto& [part, tensor] : state.tensors) {
      const std::string path = absl::StrCat(name, "/", base::Printable(part, kMaxTensorNameBytes));
      ASSIGN_OR_RETURN(hashes.emplace_back(), HashOf(path, tensor));
    }
    hashes.push_back({name + " (metadata)", ChecksumOf(net::BytesOf(state.metadata))});
  }
  return hashes;
}

}  // namespace lightship::client
