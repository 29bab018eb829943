#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/src/state/registry.h"

// The format of a heal as one stream, as pure functions. A heal in chunks has the same manifest.
// Numbers are little-endian. The donor sends:
//
//   header    "LSST" version:1 manifest_bytes:4 manifest_checksum:8
//   manifest  states:4, and for each in order of name:
//               name metadata_bytes:4 tensors:4, and for each of those: name type:1 count:8
//             where a name is its length:2 and its bytes
//   contents  for each state, its metadata and then its tensors, with no padding
//   trailer   the checksum of all the bytes before it:8
//
// The manifest has a checksum of its own, so that a damaged one is refused before any memory is
// allocated for the sizes that it lists.
namespace lightship::client {

inline constexpr size_t kHeaderBytes = 17;
inline constexpr size_t kTrailerBytes = 8;

inline constexpr size_t kMaxTensors = 1 << 20;     // In all states together.
inline constexpr size_t kMaxStates = kMaxTensors;  // Each tensor may be registered by itself.
inline constexpr size_t kMaxStateNameBytes = 256;
inline constexpr size_t kMaxTensorNameBytes = 1024;
inline constexpr size_t kMaxMetadataBytes = 64 << 20;
inline constexpr size_t kMaxManifestBytes = 64 << 20;
inline constexpr uint64_t kMaxContentBytes = uint64_t{1} << 46;  // Keeps sums far from overflow.

struct TensorLayout {
  std::string name;
  DataType type = DataType::kFloat32;
  uint64_t count = 0;

  uint64_t bytes() const { return count * SizeOf(type); }
  friend bool operator==(const TensorLayout&, const TensorLayout&) = default;
};

struct StateLayout {
  uint64_t metadata_bytes = 0;
  std::vector<TensorLayout> tensors;

  friend bool operator==(const StateLayout&, const StateLayout&) = default;
};

// A snapshot without its contents.
using Manifest = std::map<std::string, StateLayout>;

StateLayout LayoutOf(const State& state);
Manifest ManifestOf(const Snapshot& snapshot);

// InvalidArgument unless the name is 1 to kMaxStateNameBytes of printable UTF-8.
absl::Status CheckStateName(absl::string_view name);

// The size of the contents, or InvalidArgument for a manifest that is past a limit.
absl::StatusOr<uint64_t> ContentBytes(const Manifest& manifest);

// Fails if the manifest is past a limit, as ContentBytes does.
absl::StatusOr<std::string> EncodeManifest(const Manifest& manifest);

// Takes any bytes, and accepts only what EncodeManifest writes. Its memory use is in proportion to
// their length.
absl::StatusOr<Manifest> DecodeManifest(absl::string_view bytes);

struct Header {
  size_t manifest_bytes = 0;
  uint64_t manifest_checksum = 0;
};

// `manifest` comes from EncodeManifest.
std::string EncodeHeader(absl::string_view manifest);
absl::StatusOr<Header> DecodeHeader(absl::string_view bytes);

std::string EncodeTrailer(uint64_t checksum);

}  // namespace lightship::client
