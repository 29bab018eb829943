#include "client/src/state/arrival.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "absl/strings/string_view.h"
#include "client/src/state/manifest.h"
#include "client/src/state/staging.h"
#include "lib/base/status_macros.h"
#include "lib/collective/memory.h"

namespace lightship::client {
namespace {

size_t BlocksIn(uint64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

// The entries of a list of blocks that a chunk touches.
template <typename Flags>
auto BlocksOf(Flags& flags, const Chunk& chunk) {
  const size_t first = chunk.offset / kBlockBytes;
  return std::span(flags).subspan(first, BlocksIn(chunk.offset + chunk.bytes) - first);
}

// Calls `visit(offset, bytes, flag)` for each run of blocks with one flag, from `offset` to `end`.
template <typename Visit>
absl::Status ForEachRun(const std::vector<uint8_t>& flags, uint64_t offset, uint64_t end,
                        Visit visit) {
  while (offset < end) {
    const auto first = flags.begin() + static_cast<ptrdiff_t>(offset / kBlockBytes);
    const auto last = std::find(first, flags.begin() + static_cast<ptrdiff_t>(BlocksIn(end)),
                                *first == 0 ? 1 : 0);
    const uint64_t stop = std::min<uint64_t>((last - flags.begin()) * kBlockBytes, end);
    RETURN_IF_ERROR(visit(offset, stop - offset, *first != 0));
    offset = stop;
  }
  return absl::OkStatus();
}

absl::Status CopyRange(const Tensor& to, const Tensor& from, uint64_t offset, size_t bytes) {
  return collective::CopyBytes(BytesAt(to, offset, bytes), BytesAt(from, offset, bytes));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Arrival>> Arrival::Prepare(Snapshot outline, SavedState own, Way way,
                                                          std::shared_ptr<Arrival> earlier) {
  auto arrival = std::make_shared<Arrival>(std::move(outline), std::move(own), way);
  const bool both_staged = earlier != nullptr && earlier->way_ == way && way == Way::kStaged;
  const auto same_tensors = [](const auto& a, const auto& b) {
    return LayoutOf(a.second).tensors == LayoutOf(b.second).tensors;
  };
  if (!both_staged || !std::ranges::equal(earlier->outline(), arrival->outline(), same_tensors)) {
    earlier.reset();
  }
  RETURN_IF_ERROR(arrival->AllocateStaging(earlier.get()));
  return arrival;
}

Arrival::Arrival(Snapshot outline, SavedState own, Way way)
    : ChunkSource(std::move(outline), own.traits), own_(std::move(own)), way_(way) {
  for (const auto& [name, theirs] : this->outline()) {
    slots_.push_back(SlotsFor(theirs, own_.snapshot.at(name), own_.traits[slots_.size()]));
  }
}

std::vector<Arrival::Slot> Arrival::SlotsFor(const State& theirs, const State& ours,
                                             const StateTraits& traits) const {
  // Tensors with the same name are paired in order.
  std::multimap<absl::string_view, size_t> unpaired;
  for (size_t i = 0; i < ours.tensors.size(); ++i) unpaired.emplace(ours.tensors[i].name, i);
  std::vector<Slot> slots;
  slots.reserve(theirs.tensors.size());
  for (const auto& [name, tensor] : theirs.tensors) {
    Slot& slot = slots.emplace_back();
    slot.bytes = tensor.bytes();
    bool writable = false;
    if (const auto pair = unpaired.lower_bound(name);
        pair != unpaired.end() && pair->first == name) {
      const size_t index = unpaired.extract(pair).mapped();
      const Tensor& own = ours.tensors[index].tensor;
      if (own.type() == tensor.type() && own.count() == tensor.count()) slot.own = own;
      writable = slot.own && !traits.tensors[index].read_only;
      slot.parameter = traits.tensors[index].parameter;
    }
    if (way_ != Way::kStaged && writable && traits.replicated) {
      slot.mode = Slot::Mode::kOverwrite;
    } else if (way_ != Way::kOnlyInPlace) {
      // A load callback takes host memory.
      const bool patch =
          writable && (traits.plain || (traits.loads_in_place && !collective::OnGpu(*slot.own)));
      slot.mode = patch ? Slot::Mode::kPatch : Slot::Mode::kCopy;
      slot.is_staged.resize(BlocksIn(slot.bytes));
      slot.is_settled.resize(BlocksIn(slot.bytes));
    }
  }
  return slots;
}

absl::Status Arrival::AllocateStaging(Arrival* earlier) {
  if (way_ == Way::kOnlyInPlace) return absl::OkStatus();
  if (earlier != nullptr) {
    staging_ = std::move(earlier->staging_);
  } else {
    Manifest manifest = ManifestOf(outline());
    auto slots = slots_.begin();
    for (auto& [name, layout] : manifest) {
      layout.metadata_bytes = 0;
      for (size_t i = 0; i < layout.tensors.size(); ++i) {
        if ((*slots)[i].mode == Slot::Mode::kOverwrite) layout.tensors[i].count = 0;
      }
      ++slots;
    }
    ASSIGN_OR_RETURN(staging_, Stage(manifest));
  }
  size_t index = 0;
  for (const auto& [name, state] : staging_) {
    for (size_t i = 0; i < state.tensors.size(); ++i) {
      slots_[index][i].staged = state.tensors[i].tensor;
      if (earlier != nullptr) slots_[index][i].is_staged = earlier->slots_[index][i].is_staged;
    }
    ++index;
  }
  return absl::OkStatus();
}

std::vector<Strand> Arrival::Strands(Scope scope) const {
  std::vector<Strand> strands;
  uint32_t index = 0;
  for (const auto& [name, state] : outline()) {
    const bool wanted = own_.traits[index].replicated == (scope == Scope::kReplicated);
    for (uint32_t i = 0; wanted && i < state.tensors.size(); ++i) {
      const Slot& slot = slots_[index][i];
      if (slot.mode == Slot::Mode::kLeftOut || slot.bytes == 0) continue;
      strands.push_back({index, i, slot.bytes, slot.parameter, state.tensors[i].tensor.count()});
    }
    ++index;
  }
  return strands;
}

uint64_t Arrival::CertainNeed() const {
  uint64_t bytes = 0;
  for (const std::vector<Slot>& slots : slots_) {
    for (const Slot& slot : slots) {
      if (slot.mode != Slot::Mode::kCopy) continue;
      bytes += std::min<uint64_t>(slot.bytes, kBlockBytes * std::ranges::count(slot.is_staged, 0));
    }
  }
  return bytes;
}

std::vector<Strand> Arrival::StagedWhereDifferent() const {
  std::vector<Strand> strands = Strands(Scope::kReplicated);
  std::erase_if(strands, [&](const Strand& strand) {
    return slots_[strand.state][strand.tensor].mode != Slot::Mode::kPatch;
  });
  return strands;
}

bool Arrival::HasBytes(const Chunk& chunk) const {
  const Slot& slot = SlotOf(chunk);
  return slot.own || std::ranges::count(BlocksOf(slot.is_staged, chunk), 0) == 0;
}

absl::Status Arrival::Read(const Chunk& chunk, const TakeBytes& take) const {
  const Slot& slot = SlotOf(chunk);
  const auto read = [&](uint64_t offset, size_t bytes, bool staged) {
    return collective::ReadBytes(BytesAt(staged ? slot.staged : *slot.own, offset, bytes), take);
  };
  if (slot.mode == Slot::Mode::kOverwrite) return read(chunk.offset, chunk.bytes, false);
  return ForEachRun(slot.is_staged, chunk.offset, chunk.offset + chunk.bytes, read);
}

absl::Status Arrival::Keep(const Chunk& chunk) {
  Slot& slot = SlotOf(chunk);
  if (slot.mode == Slot::Mode::kCopy) {
    RETURN_IF_ERROR(ForEachRun(slot.is_staged, chunk.offset, chunk.offset + chunk.bytes,
                               [&](uint64_t offset, size_t bytes, bool staged) {
                                 return staged ? absl::OkStatus()
                                               : CopyRange(slot.staged, *slot.own, offset, bytes);
                               }));
    std::ranges::fill(BlocksOf(slot.is_staged, chunk), 1);
  }
  Settle(chunk, /*written=*/false);
  return absl::OkStatus();
}

absl::Status Arrival::Write(const Chunk& chunk, std::span<const std::byte> bytes) {
  Slot& slot = SlotOf(chunk);
  const bool overwrite = slot.mode == Slot::Mode::kOverwrite;
  RETURN_IF_ERROR(collective::CopyBytes(
      BytesAt(overwrite ? *slot.own : slot.staged, chunk.offset, chunk.bytes),
      Tensor(const_cast<std::byte*>(bytes.data()), bytes.size(), DataType::kUInt8)));
  if (!overwrite) std::ranges::fill(BlocksOf(slot.is_staged, chunk), 1);
  Settle(chunk, /*written=*/true);
  return absl::OkStatus();
}

void Arrival::Settle(const Chunk& chunk, bool written) {
  Slot& slot = SlotOf(chunk);
  const base::MutexLock lock(mutex_);
  slot.written = slot.written || written;
  if (slot.mode == Slot::Mode::kOverwrite) return;
  std::ranges::fill(BlocksOf(slot.is_settled, chunk), 1);
  settled_.NotifyAll();
}

bool Arrival::Await(const Chunk& chunk) const {
  const Slot& slot = SlotOf(chunk);
  const base::MutexLock lock(mutex_);
  settled_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return interrupted_ || std::ranges::count(BlocksOf(slot.is_settled, chunk), 0) == 0;
  });
  return !interrupted_;
}

void Arrival::Interrupt() {
  const base::MutexLock lock(mutex_);
  interrupted_ = true;
  settled_.NotifyAll();
}

bool Arrival::Differs(size_t index, const std::string& name) const {
  const State& theirs = outline().at(name);
  const State& ours = own_.snapshot.at(name);
  return theirs.metadata != ours.metadata || theirs.tensors.size() != ours.tensors.size() ||
         std::ranges::any_of(slots_[index],
                             [](const Slot& slot) { return slot.written || !slot.own; });
}

absl::Status Arrival::Install(const StateRegistry& registry, bool per_replica) {
  // Load callbacks go first, so that one that rejects the state leaves the plain tensors unchanged.
  for (const bool plain : {false, true}) {
    size_t next = 0;
    for (const auto& [name, theirs] : outline()) {
      const size_t index = next++;
      const StateTraits& traits = own_.traits[index];
      const bool due =
          traits.replicated ? way_ == Way::kStaged || Differs(index, name) : per_replica;
      if (traits.plain != plain || !due) continue;
      ASSIGN_OR_RETURN(const State state, Assemble(index, name));
      RETURN_IF_ERROR(registry.Load(name, state));
    }
  }
  return absl::OkStatus();
}

// Puts one state together for loading. It has the joiner's own memory wherever that can be.
absl::StatusOr<State> Arrival::Assemble(size_t index, const std::string& name) {
  const State& ours = own_.snapshot.at(name);
  const bool plain = own_.traits[index].plain;
  State state = outline().at(name);
  auto owners = std::make_shared<std::vector<std::shared_ptr<void>>>(1, staging_.at(name).owner);
  bool has_own_memory = false;
  for (size_t i = 0; i < state.tensors.size(); ++i) {
    const Slot& slot = slots_[index][i];
    Tensor& tensor = state.tensors[i].tensor = slot.staged;
    if (slot.mode == Slot::Mode::kCopy) {
      // What has not arrived, if anything, stays as it was.
      if (!slot.own) continue;
      RETURN_IF_ERROR(ForEachRun(slot.is_staged, 0, slot.bytes, [&](auto at, auto bytes, bool has) {
        return has ? absl::OkStatus() : CopyRange(slot.staged, *slot.own, at, bytes);
      }));
      continue;
    }
    if (slot.mode == Slot::Mode::kPatch) {
      if (std::ranges::count(slot.is_staged, 0) == 0) continue;
      RETURN_IF_ERROR(ForEachRun(slot.is_staged, 0, slot.bytes, [&](auto at, auto bytes, bool has) {
        return has ? CopyRange(*slot.own, slot.staged, at, bytes) : absl::OkStatus();
      }));
    }
    tensor = *slot.own;
    if (plain || (ours.owner != nullptr && !collective::OnGpu(tensor))) {
      has_own_memory = true;
      continue;
    }
    // The callback might free this memory before it reads it, or cannot read it where it is.
    ASSIGN_OR_RETURN(const State copy, CopyToHost({.tensors = {{"", tensor}}}));
    tensor = copy.tensors[0].tensor;
    owners->push_back(copy.owner);
  }
  if (has_own_memory) owners->push_back(ours.owner);
  state.owner = std::move(owners);
  return state;
}

std::vector<std::string> Arrival::Written() const {
  std::vector<std::string> names;
  const base::MutexLock lock(mutex_);
  size_t index = 0;
  for (const auto& [name, state] : outline()) {
    for (size_t i = 0; own_.traits[index].replicated && i < state.tensors.size(); ++i) {
      if (slots_[index][i].written) names.push_back(PathOf(name, state.tensors[i].name));
    }
    ++index;
  }
  return names;
}

}  // namespace lightship::client
