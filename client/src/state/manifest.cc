#include "client/src/state/manifest.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/state/checksum.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

using net::AppendNumber;
using net::WireReader;

constexpr absl::string_view kMagic = "LSST";
constexpr uint8_t kVersion = 1;
// The size of a state's and of a tensor's entry in the manifest, without the bytes of its name.
constexpr size_t kBytesPerState = 2 + 4 + 4;
constexpr size_t kBytesPerTensor = 2 + 1 + 8;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::Status Malformed() { return Invalid("the manifest is malformed"); }

struct Totals {
  uint64_t tensors = 0;
  uint64_t manifest_bytes = 4;
  uint64_t content_bytes = 0;
};

absl::Status AddContent(uint64_t count, size_t element, Totals& totals) {
  if (count > (kMaxContentBytes - totals.content_bytes) / element) {
    return Invalid("a rank's state may have at most ", kMaxContentBytes >> 40,
                   " TiB; check for a negative length");
  }
  totals.content_bytes += count * element;
  return absl::OkStatus();
}

absl::Status AddState(const std::string& name, const StateLayout& state, Totals& totals) {
  if (state.metadata_bytes > kMaxMetadataBytes) {
    return Invalid("its metadata has ", state.metadata_bytes, " bytes, and the limit is ",
                   kMaxMetadataBytes >> 20, " MiB; save the bulk as a uint8 tensor");
  }
  RETURN_IF_ERROR(AddContent(state.metadata_bytes, 1, totals));
  totals.tensors += state.tensors.size();
  totals.manifest_bytes += kBytesPerState + name.size();
  for (const TensorLayout& tensor : state.tensors) {
    if (tensor.name.size() > kMaxTensorNameBytes) {
      return Invalid("the tensor name ", base::Quoted(tensor.name), " is too long; use at most ",
                     kMaxTensorNameBytes, " bytes");
    }
    if (SizeOf(tensor.type) == 0) return Invalid(base::Quoted(tensor.name), " has an unknown type");
    RETURN_IF_ERROR(AddContent(tensor.count, SizeOf(tensor.type), totals));
    totals.manifest_bytes += kBytesPerTensor + tensor.name.size();
  }
  return absl::OkStatus();
}

void AppendName(std::string& out, const std::string& name) {
  AppendNumber(out, static_cast<uint16_t>(name.size()));
  out += name;
}

std::string ReadName(WireReader& in) { return std::string(in.Bytes(in.Number<uint16_t>())); }

// The count of tensors is untrusted, so no memory is reserved for it. Reading stops when the bytes
// run out.
StateLayout ReadState(WireReader& in) {
  StateLayout state = {.metadata_bytes = in.Number<uint32_t>()};
  for (auto left = in.Number<uint32_t>(); left > 0 && in.ok(); --left) {
    state.tensors.push_back({.name = ReadName(in),
                             .type = static_cast<DataType>(in.Number<uint8_t>()),
                             .count = in.Number<uint64_t>()});
  }
  return state;
}

}  // namespace

StateLayout LayoutOf(const State& state) {
  StateLayout layout = {.metadata_bytes = state.metadata.size()};
  layout.tensors.reserve(state.tensors.size());
  for (const auto& [name, tensor] : state.tensors) {
    layout.tensors.push_back({name, tensor.type(), tensor.count()});
  }
  return layout;
}

Manifest ManifestOf(const Snapshot& snapshot) {
  Manifest manifest;
  for (const auto& [name, state] : snapshot) manifest.emplace(name, LayoutOf(state));
  return manifest;
}

absl::Status CheckStateName(absl::string_view name) {
  if (!name.empty() && name.size() <= kMaxStateNameBytes && base::Printable(name) == name) {
    return absl::OkStatus();
  }
  return Invalid(base::Quoted(name), " cannot name state; use 1 to ", kMaxStateNameBytes,
                 " bytes of printable text");
}

absl::StatusOr<uint64_t> ContentBytes(const Manifest& manifest) {
  Totals totals;
  for (const auto& [name, state] : manifest) {
    RETURN_IF_ERROR(CheckStateName(name));
    if (const absl::Status added = AddState(name, state, totals); !added.ok()) {
      return base::Annotate(added, "state " + base::Quoted(name));
    }
  }
  if (manifest.size() > kMaxStates || totals.tensors > kMaxTensors ||
      totals.manifest_bytes > kMaxManifestBytes) {
    return Invalid("a heal carries at most ", kMaxStates, " states and ", kMaxTensors,
                   " tensors, listed in ", kMaxManifestBytes >> 20,
                   " MiB; join small tensors together");
  }
  return totals.content_bytes;
}

absl::StatusOr<std::string> EncodeManifest(const Manifest& manifest) {
  RETURN_IF_ERROR(ContentBytes(manifest).status());
  std::string out;
  AppendNumber(out, static_cast<uint32_t>(manifest.size()));
  for (const auto& [name, state] : manifest) {
    AppendName(out, name);
    AppendNumber(out, static_cast<uint32_t>(state.metadata_bytes));
    AppendNumber(out, static_cast<uint32_t>(state.tensors.size()));
    for (const TensorLayout& tensor : state.tensors) {
      AppendName(out, tensor.name);
      AppendNumber(out, static_cast<uint8_t>(tensor.type));
      AppendNumber(out, tensor.count);
    }
  }
  return out;
}

absl::StatusOr<Manifest> DecodeManifest(absl::string_view bytes) {
  WireReader in(bytes);
  const auto states = in.Number<uint32_t>();
  if (bytes.size() > kMaxManifestBytes || states > kMaxStates) return Malformed();
  Manifest manifest;
  while (manifest.size() < states && in.ok()) {
    std::string name = ReadName(in);
    if (!manifest.empty() && name <= manifest.rbegin()->first) return Malformed();
    manifest.emplace_hint(manifest.end(), std::move(name), ReadState(in));
  }
  if (!in.finished()) return Malformed();
  RETURN_IF_ERROR(ContentBytes(manifest).status());
  return manifest;
}

std::string EncodeHeader(absl::string_view manifest) {
  std::string out(kMagic);
  AppendNumber(out, kVersion);
  AppendNumber(out, static_cast<uint32_t>(manifest.size()));
  AppendNumber(out, ChecksumOf(net::BytesOf(manifest)));
  return out;
}

absl::StatusOr<Header> DecodeHeader(absl::string_view bytes) {
  WireReader in(bytes);
  const absl::string_view magic = in.Bytes(kMagic.size());
  const auto version = in.Number<uint8_t>();
  const Header header = {.manifest_bytes = in.Number<uint32_t>(),
                         .manifest_checksum = in.Number<uint64_t>()};
  if (magic == kMagic && version != kVersion) {
    return Invalid("the state is in format ", version, " and this rank reads format ", kVersion,
                   "; run one Lightship release on all ranks");
  }
  if (magic != kMagic || !in.finished() || header.manifest_bytes > kMaxManifestBytes) {
    return Invalid("the state's header is malformed");
  }
  return header;
}

std::string EncodeTrailer(uint64_t checksum) {
  std::string out;
  AppendNumber(out, checksum);
  return out;
}

}  // namespace lightship::client
