#include "client/src/state/chunk.h"

#include "client/src/state/checksum.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

constexpr size_t kBytesPerChunk = 20;

absl::Status MalformedRequest() { return absl::InvalidArgumentError("the request is malformed"); }

}  // namespace

uint64_t SizeOf(std::span<const Chunk> chunks) {
  uint64_t bytes = 0;
  for (const Chunk& chunk : chunks) bytes += chunk.bytes;
  return bytes;
}

Chunks Joined(std::span<const Chunk> chunks) {
  Chunks runs;
  for (const Chunk& chunk : chunks) {
    Chunk* last = runs.empty() ? nullptr : &runs.back();
    if (last != nullptr && last->state == chunk.state && last->tensor == chunk.tensor &&
        last->offset + last->bytes == chunk.offset) {
      last->bytes += chunk.bytes;
    } else {
      runs.push_back(chunk);
    }
  }
  return runs;
}

size_t ChunksInFrame(std::span<const Chunk> chunks) {
  size_t count = 0;
  for (size_t bytes = 0; count < chunks.size(); ++count) {
    bytes += chunks[count].bytes;
    if (bytes > kMaxChunkBytes) break;
  }
  return count;
}

std::string EncodeRequest(const Request& request) {
  std::string out;
  out.reserve(kRequestHeaderBytes + kBytesPerChunk * request.chunks.size());
  net::AppendNumber(out, static_cast<uint8_t>(request.ask));
  net::AppendNumber(out, static_cast<uint8_t>(request.urgent));
  net::AppendNumber(out, static_cast<uint8_t>(request.early));
  net::AppendNumber(out, request.rank);
  net::AppendNumber(out, request.round);
  net::AppendNumber(out, request.digest);
  net::AppendNumber(out, static_cast<uint32_t>(request.chunks.size()));
  for (const Chunk& chunk : request.chunks) {
    net::AppendNumber(out, chunk.state);
    net::AppendNumber(out, chunk.tensor);
    net::AppendNumber(out, chunk.offset);
    net::AppendNumber(out, chunk.bytes);
  }
  return out;
}

absl::StatusOr<size_t> RestOfRequest(absl::string_view header) {
  net::WireReader in(header);
  in.Bytes(kRequestHeaderBytes - sizeof(uint32_t));
  const auto chunks = in.Number<uint32_t>();
  if (!in.ok() || chunks > kMaxChunksPerRequest) return MalformedRequest();
  return chunks * kBytesPerChunk;
}

absl::StatusOr<Request> DecodeRequest(absl::string_view bytes) {
  if (!RestOfRequest(bytes).ok()) return MalformedRequest();
  net::WireReader in(bytes);
  const auto ask = static_cast<Request::Ask>(in.Number<uint8_t>());
  const auto urgent = in.Number<uint8_t>();
  const auto early = in.Number<uint8_t>();
  Request request = {.ask = ask,
                     .urgent = urgent != 0,
                     .early = early != 0,
                     .rank = in.Number<uint32_t>(),
                     .round = in.Number<uint64_t>(),
                     .digest = in.Number<uint64_t>(),
                     .chunks = Chunks(in.Number<uint32_t>())};
  for (Chunk& chunk : request.chunks) {
    chunk = {in.Number<uint32_t>(), in.Number<uint32_t>(), in.Number<uint64_t>(),
             in.Number<uint32_t>()};
    if (chunk.bytes == 0 || chunk.bytes > kMaxChunkBytes) return MalformedRequest();
  }
  if (!in.finished() || ask > Request::Ask::kNothing || urgent > 1 || early > 1)
    return MalformedRequest();
  return request;
}

Frame FrameFor(Frame::Answer answer, std::span<const std::byte> payload, uint64_t seed) {
  return {answer, static_cast<uint32_t>(payload.size()),
          ChecksumOf(payload, seed + static_cast<uint64_t>(answer))};
}

std::string EncodeFrame(const Frame& frame) {
  std::string out;
  net::AppendNumber(out, static_cast<uint8_t>(frame.answer));
  net::AppendNumber(out, frame.payload_bytes);
  net::AppendNumber(out, frame.checksum);
  return out;
}

absl::StatusOr<Frame> DecodeFrame(absl::string_view header) {
  net::WireReader in(header);
  const Frame frame = {static_cast<Frame::Answer>(in.Number<uint8_t>()), in.Number<uint32_t>(),
                       in.Number<uint64_t>()};
  if (!in.finished() || frame.answer > Frame::Answer::kNotByNccl ||
      (frame.answer != Frame::Answer::kData && frame.payload_bytes != 0)) {
    return absl::DataLossError("the donor's answer is malformed");
  }
  return frame;
}

uint64_t OutlineDigest(const Snapshot& outline, const std::vector<StateTraits>& traits) {
  Checksum digest;
  const auto add = [&](const std::string& text, uint64_t number) {
    std::string numbers;
    net::AppendNumber(numbers, uint64_t{text.size()});
    net::AppendNumber(numbers, number);
    digest.Add(net::BytesOf(numbers));
    digest.Add(net::BytesOf(text));
  };
  auto next = traits.begin();
  for (const auto& [name, state] : outline) {
    const bool replicated = (next++)->replicated;
    add(name, replicated ? 1 : 0);
    if (!replicated) continue;
    add(state.metadata, state.tensors.size());
    for (const auto& [part, tensor] : state.tensors) {
      add(part, tensor.count() << 8 | static_cast<uint64_t>(tensor.type()));
    }
  }
  return digest.value() | 1;
}

}  // namespace lightship::client
