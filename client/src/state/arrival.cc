#include "client/src/state/arrival.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/string_view.h"
#include "client/src/state/manifest.h"
#include "client/src/state/staging.h"
#include "lib/base/status_macros.h"
#include "lib/collective/cuda/room.h"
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

// Copies those blocks from `offset` to `end` whose flag is `wanted`.
absl::Status CopyBlocks(const Tensor& to, const Tensor& from, const std::vector<uint8_t>& flags,
                        bool wanted, uint64_t offset, uint64_t end) {
  return ForEachRun(flags, offset, end, [&](uint64_t at, size_t bytes, bool flag) {
    if (flag != wanted) return absl::OkStatus();
    return collective::CopyBytes(BytesAt(to, at, bytes), BytesAt(from, at, bytes));
  });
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
  const std::set<Place> sharing = FindSharing();
  // Callbacks load in the order of their names, and plain tensors come last.
  const auto first_with_effects =
      std::ranges::find(own_.traits, false, &StateTraits::loads_only_itself);
  for (const auto& [name, theirs] : this->outline()) {
    const auto traits = own_.traits.begin() + std::ssize(slots_);
    const bool may_be_changed = first_with_effects < (traits->plain ? own_.traits.end() : traits);
    slots_.push_back(
        SlotsFor(theirs, slots_.size(), own_.snapshot.at(name), sharing, may_be_changed));
  }
}

// Of own tensors that overlap in memory, all but one.
std::set<Arrival::Place> Arrival::FindSharing() const {
  std::set<Place> sharing;
  if (way_ == Way::kStaged) return sharing;
  std::multimap<uintptr_t, std::pair<size_t, Place>> by_address;
  size_t index = 0;
  for (const auto& [name, state] : own_.snapshot) {
    for (size_t i = 0; own_.traits[index].replicated && i < state.tensors.size(); ++i) {
      const Tensor& tensor = state.tensors[i].tensor;
      by_address.insert({reinterpret_cast<uintptr_t>(tensor.data()), {tensor.bytes(), {index, i}}});
    }
    ++index;
  }
  uintptr_t end = 0;
  for (const auto& [address, range] : by_address) {
    if (address < end) {
      sharing.insert(range.second);
    } else {
      end = address + range.first;
    }
  }
  return sharing;
}

// With `may_be_changed`, a load callback that runs before this state's turn might write to it.
std::vector<Arrival::Slot> Arrival::SlotsFor(const State& theirs, size_t index, const State& ours,
                                             const std::set<Place>& sharing,
                                             bool may_be_changed) const {
  const StateTraits& traits = own_.traits[index];
  // Tensors with the same name are paired in order.
  std::multimap<absl::string_view, size_t> unpaired;
  for (size_t i = 0; i < ours.tensors.size(); ++i) unpaired.emplace(ours.tensors[i].name, i);
  std::vector<Slot> slots;
  slots.reserve(theirs.tensors.size());
  for (const auto& [name, tensor] : theirs.tensors) {
    Slot& slot = slots.emplace_back();
    slot.bytes = tensor.bytes();
    bool writable = false;
    bool frozen = false;
    if (const auto pair = unpaired.lower_bound(name);
        pair != unpaired.end() && pair->first == name) {
      const size_t i = unpaired.extract(pair).mapped();
      const Tensor& own = ours.tensors[i].tensor;
      if (own.type() == tensor.type() && own.count() == tensor.count()) slot.own = own;
      slot.shares_memory = sharing.contains({index, i});
      writable = slot.own && !traits.tensors[i].read_only && !slot.shares_memory;
      frozen = traits.tensors[i].frozen;
      slot.parameter = traits.tensors[i].parameter;
    }
    if (way_ != Way::kStaged && writable && traits.replicated) {
      slot.mode = Slot::Mode::kOverwrite;
    } else if (way_ != Way::kOnlyInPlace) {
      const bool takes_gpu = traits.plain || traits.loads_from_gpu;
      const bool patch = writable && (frozen || !may_be_changed) &&
                         (traits.plain || traits.loads_in_place) &&
                         (takes_gpu || !collective::OnGpu(*slot.own));
      slot.mode = patch ? Slot::Mode::kPatch : Slot::Mode::kCopy;
      // Frozen state seldom differs, and on the host only what does takes memory.
      slot.may_stage_on_gpu = takes_gpu && collective::OnGpu(tensor) && slot.bytes > 0 &&
                              !(frozen && patch) && (!slot.own || collective::OnGpu(*slot.own));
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
    RETURN_IF_ERROR(StageOnGpu());
    Manifest manifest = ManifestOf(outline());
    auto slots = slots_.begin();
    for (auto& [name, layout] : manifest) {
      layout.metadata_bytes = 0;
      for (size_t i = 0; i < layout.tensors.size(); ++i) {
        const Slot& slot = (*slots)[i];
        if (slot.mode == Slot::Mode::kOverwrite || slot.gpu_memory) layout.tensors[i].count = 0;
      }
      ++slots;
    }
    ASSIGN_OR_RETURN(staging_, Stage(manifest));
  }
  size_t index = 0;
  for (const auto& [name, state] : staging_) {
    for (size_t i = 0; i < state.tensors.size(); ++i) {
      Slot& slot = slots_[index][i];
      if (earlier != nullptr) {
        const Slot& before = earlier->slots_[index][i];
        std::tie(slot.staged, slot.gpu_memory, slot.is_staged) =
            std::tie(before.staged, before.gpu_memory, before.is_staged);
      }
      if (slot.gpu_memory == nullptr) slot.staged = state.tensors[i].tensor;
    }
    ++index;
  }
  return absl::OkStatus();
}

// Loading may make two more copies of what is staged, so that gets a third of the free memory.
absl::Status Arrival::StageOnGpu() {
  constexpr size_t kCopies = 3;
  std::vector<std::pair<Slot*, Tensor>> wanted;
  size_t bytes = 0;
  for (auto slots = slots_.begin(); const auto& [name, state] : outline()) {
    for (size_t i = 0; Slot & slot : *slots++) {
      const Tensor& theirs = state.tensors[i++].tensor;
      if (!slot.may_stage_on_gpu) continue;
      wanted.emplace_back(&slot, theirs);
      bytes += slot.bytes;
    }
  }
  if (wanted.empty()) return absl::OkStatus();
  const Device device = wanted[0].second.device();
  ASSIGN_OR_RETURN(const auto* gpu, collective::cuda::Gpu::Get(device.index));
  ASSIGN_OR_RETURN(size_t room, collective::cuda::FreeBytes(*gpu, kCopies * bytes));
  collective::Arithmetic arithmetic;
  for (const auto& [slot, theirs] : wanted) {
    if (kCopies * slot->bytes > room) continue;
    room -= kCopies * slot->bytes;
    absl::StatusOr<collective::Allocation> memory = collective::Allocate(device, slot->bytes);
    if (!memory.ok()) break;
    slot->gpu_memory = std::move(memory->owner);
    slot->staged = {memory->bytes.data(), theirs.count(), theirs.type(), device,
                    memory->bytes.stream()};
    arithmetic.Zero(slot->staged);
  }
  return arithmetic.Finish();
}

std::vector<Strand> Arrival::Strands(Scope scope) const {
  std::vector<Strand> strands;
  uint32_t index = 0;
  for (const auto& [name, state] : outline()) {
    const bool wanted = own_.traits[index].replicated == (scope != Scope::kPerReplica);
    for (uint32_t i = 0; wanted && i < state.tensors.size(); ++i) {
      const Slot& slot = slots_[index][i];
      if (slot.mode == Slot::Mode::kLeftOut || slot.bytes == 0) continue;
      if (slot.shares_memory != (scope == Scope::kSharingMemory)) continue;
      strands.push_back({index, i, slot.bytes, slot.parameter, state.tensors[i].tensor.count()});
    }
    ++index;
  }
  return strands;
}

uint64_t Arrival::CertainNeed() const {
  uint64_t bytes = 0;
  size_t index = 0;
  for (const auto& [name, state] : outline()) {
    const bool loads = !own_.traits[index].loads_only_itself || Differs(index, name);
    for (const Slot& slot : slots_[index]) {
      if (slot.gpu_memory != nullptr) continue;
      if (slot.mode == Slot::Mode::kCopy) {
        bytes +=
            std::min<uint64_t>(slot.bytes, kBlockBytes * std::ranges::count(slot.is_staged, 0));
      } else if (slot.own && loads && !CanLoadOwn(index, name, *slot.own)) {
        bytes += slot.bytes;
      }
    }
    ++index;
  }
  return bytes;
}

std::vector<Strand> Arrival::StagedWhereDifferent() const {
  std::vector<Strand> strands = Strands(Scope::kReplicated);
  std::erase_if(strands, [&](const Strand& strand) {
    return slots_[strand.state][strand.tensor].mode != Slot::Mode::kPatch || OnGpu(strand);
  });
  return strands;
}

bool Arrival::HasBytes(const Chunk& chunk) const {
  const Slot& slot = SlotOf(chunk);
  return slot.own || std::ranges::count(BlocksOf(slot.is_staged, chunk), 0) == 0;
}

std::vector<Tensor> Arrival::Parts(const Chunk& chunk) const {
  const Slot& slot = SlotOf(chunk);
  if (slot.mode == Slot::Mode::kOverwrite) return {Destination(chunk)};
  std::vector<Tensor> parts;
  const auto add = [&](uint64_t offset, size_t bytes, bool staged) {
    parts.push_back(BytesAt(staged ? slot.staged : *slot.own, offset, bytes));
    return absl::OkStatus();
  };
  ForEachRun(slot.is_staged, chunk.offset, chunk.offset + chunk.bytes, add).IgnoreError();
  return parts;
}

absl::Status Arrival::Keep(const Chunk& chunk) {
  Slot& slot = SlotOf(chunk);
  if (slot.mode == Slot::Mode::kCopy) {
    RETURN_IF_ERROR(CopyBlocks(slot.staged, *slot.own, slot.is_staged, /*wanted=*/false,
                               chunk.offset, chunk.offset + chunk.bytes));
    std::ranges::fill(BlocksOf(slot.is_staged, chunk), 1);
  }
  Settle(chunk, /*written=*/false);
  return absl::OkStatus();
}

absl::Status Arrival::Write(const Chunk& chunk, std::span<const std::byte> bytes) {
  RETURN_IF_ERROR(collective::CopyBytes(
      Destination(chunk),
      Tensor(const_cast<std::byte*>(bytes.data()), bytes.size(), DataType::kUInt8)));
  NoteWritten(chunk);
  return absl::OkStatus();
}

Tensor Arrival::Destination(const Chunk& chunk) const {
  const Slot& slot = SlotOf(chunk);
  const Tensor& whole = slot.mode == Slot::Mode::kOverwrite ? *slot.own : slot.staged;
  return BytesAt(whole, chunk.offset, chunk.bytes);
}

void Arrival::NoteWritten(const Chunk& chunk) {
  Slot& slot = SlotOf(chunk);
  if (slot.mode != Slot::Mode::kOverwrite) std::ranges::fill(BlocksOf(slot.is_staged, chunk), 1);
  Settle(chunk, /*written=*/true);
}

bool Arrival::OnGpu(const Strand& strand) const {
  return collective::OnGpu(Destination({strand.state, strand.tensor}));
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

absl::Status Arrival::Install(const StateRegistry& registry, Occasion occasion) {
  // Load callbacks go first, so that one that rejects the state leaves the plain tensors unchanged.
  for (const bool plain : {false, true}) {
    size_t next = 0;
    for (const auto& [name, theirs] : outline()) {
      const size_t index = next++;
      const StateTraits& traits = own_.traits[index];
      const bool always =
          way_ == Way::kStaged || (occasion == Occasion::kWhole && !traits.loads_only_itself);
      const bool due =
          traits.replicated ? always || Differs(index, name) : occasion != Occasion::kLaterRound;
      if (traits.plain != plain || !due) continue;
      ASSIGN_OR_RETURN(const State state, Assemble(index, name));
      RETURN_IF_ERROR(registry.Load(name, state));
    }
  }
  return absl::OkStatus();
}

// A callback might free memory that has no owner before it reads it, and may not expect a GPU's.
bool Arrival::CanLoadOwn(size_t index, const std::string& name, const Tensor& own) const {
  const StateTraits& traits = own_.traits[index];
  return traits.plain || (own_.snapshot.at(name).owner != nullptr &&
                          (traits.loads_from_gpu || !collective::OnGpu(own)));
}

// Puts one state together for loading. It has the joiner's own memory wherever that can be.
absl::StatusOr<State> Arrival::Assemble(size_t index, const std::string& name) {
  const State& ours = own_.snapshot.at(name);
  State state = outline().at(name);
  auto owners = std::make_shared<std::vector<std::shared_ptr<void>>>(1, staging_.at(name).owner);
  bool has_own_memory = false;
  for (size_t i = 0; i < state.tensors.size(); ++i) {
    const Slot& slot = slots_[index][i];
    Tensor& tensor = state.tensors[i].tensor = slot.staged;
    if (slot.gpu_memory != nullptr) owners->push_back(slot.gpu_memory);
    if (slot.mode == Slot::Mode::kCopy) {
      // What has not arrived, if anything, stays as it was.
      if (!slot.own) continue;
      RETURN_IF_ERROR(
          CopyBlocks(slot.staged, *slot.own, slot.is_staged, /*wanted=*/false, 0, slot.bytes));
      continue;
    }
    if (slot.mode == Slot::Mode::kPatch) {
      if (std::ranges::count(slot.is_staged, 0) == 0) continue;
      RETURN_IF_ERROR(
          CopyBlocks(*slot.own, slot.staged, slot.is_staged, /*wanted=*/true, 0, slot.bytes));
    }
    tensor = *slot.own;
    if (CanLoadOwn(index, name, tensor)) {
      has_own_memory = true;
      continue;
    }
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
