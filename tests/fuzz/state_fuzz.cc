// What a joiner and a donor read in a heal, and the memory that is set aside on the strength of
// that.

#include <algorithm>
#include <vector>

#include "client/src/state/chunk.h"
#include "client/src/state/manifest.h"
#include "client/src/state/staging.h"
#include "lib/base/invariant.h"
#include "tests/fuzz/choices.h"

namespace lightship::fuzz {
namespace {

constexpr uint64_t kMostStagedBytes = 1 << 16;

client::Manifest AnyManifest(Choices& choose) {
  client::Manifest manifest;
  for (size_t states = choose.Below(4); states > 0; --states) {
    client::StateLayout& state = manifest[std::string(1, static_cast<char>('a' + choose.Below(8)))];
    state.metadata_bytes = choose.Below(100);
    for (size_t tensors = choose.Below(4); tensors > 0; --tensors) {
      state.tensors.push_back({.name = choose.Bytes(choose.Below(6)),
                               .type = static_cast<DataType>(choose.Below(8)),
                               .count = choose.Below(8) == 0 ? choose.Number() : choose.Below(99)});
    }
  }
  return manifest;
}

// Each tensor must have aligned memory of its own.
void CheckStaging(const client::Manifest& manifest) {
  const absl::StatusOr<client::Snapshot> staged = client::Stage(manifest);
  INVARIANT(staged.ok() && client::ManifestOf(*staged) == manifest);
  std::vector<std::span<std::byte>> regions;
  for (const auto& [name, state] : *staged) {
    for (const State::Entry& entry : state.tensors) {
      const std::span<std::byte> memory = regions.emplace_back(client::MemoryOf(entry.tensor));
      INVARIANT(reinterpret_cast<uintptr_t>(memory.data()) % client::kStagingAlignment == 0);
      std::ranges::fill(memory, static_cast<std::byte>(regions.size()));
    }
  }
  for (size_t i = 0; i < regions.size(); ++i) {
    const auto own = [&](std::byte byte) { return byte == static_cast<std::byte>(i + 1); };
    INVARIANT(std::ranges::all_of(regions[i], own));
  }
}

// A donor takes any request that it accepts at its word, so each chunk must be within the limits.
void FuzzRequest(Choices& choose) {
  client::Request request = {.ask = static_cast<client::Request::Ask>(choose.Below(3)),
                             .round = choose.Number(),
                             .chunks = client::Chunks(choose.Below(4))};
  for (client::Chunk& chunk : request.chunks) {
    chunk = {.offset = choose.Number(), .bytes = static_cast<uint32_t>(1 + choose.Below(200))};
  }
  const std::string good = client::EncodeRequest(request);
  const std::string bytes = choose.InPlaceOf(good);
  const absl::StatusOr<client::Request> read = client::DecodeRequest(bytes);
  if (!read.ok()) return INVARIANT(bytes != good);
  INVARIANT(client::EncodeRequest(*read) == bytes);
  for (const client::Chunk& chunk : read->chunks) {
    INVARIANT(client::ChunksInFrame({&chunk, 1}) == 1);
  }
}

void FuzzState(Choices& choose) {
  if (choose.Below(4) == 0) return FuzzRequest(choose);
  const absl::StatusOr<std::string> good = client::EncodeManifest(AnyManifest(choose));
  if (!good.ok()) return;
  if (choose.Below(8) == 0) {
    const std::string header = client::EncodeHeader(*good);
    const std::string bytes = choose.InPlaceOf(header);
    const absl::StatusOr<client::Header> read = client::DecodeHeader(bytes);
    INVARIANT(read.ok() ? read->manifest_bytes <= client::kMaxManifestBytes : bytes != header);
    return;
  }
  const std::string bytes = choose.InPlaceOf(*good);
  const absl::StatusOr<client::Manifest> manifest = client::DecodeManifest(bytes);
  if (!manifest.ok()) return INVARIANT(bytes != *good);
  INVARIANT(client::EncodeManifest(*manifest).value() == bytes);
  if (client::ContentBytes(*manifest).value() <= kMostStagedBytes) CheckStaging(*manifest);
}

}  // namespace
}  // namespace lightship::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lightship::fuzz::Choices choose(data, size);
  lightship::fuzz::FuzzState(choose);
  return 0;
}
