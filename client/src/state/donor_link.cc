#include "client/src/state/donor_link.h"

#include <algorithm>
#include <utility>

#include "client/src/state/checksum.h"
#include "client/src/state/chunk_source.h"
#include "client/src/state/manifest.h"
#include "lib/base/status_macros.h"
#include "lib/net/connect.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

// A request should take two round trips and this much more.
constexpr Duration kQueueTime = std::chrono::milliseconds(5);
constexpr size_t kLargestBudget = 16 << 20;

}  // namespace

DonorLink::DonorLink(net::ConnectionKey key, net::Peer donor, const net::Cancellation& cancellation)
    : key_(std::move(key)), donor_(std::move(donor)), cancellation_(cancellation) {}

absl::StatusOr<std::optional<Snapshot>> DonorLink::FetchOutline(const Request& request,
                                                                std::optional<Device> gpu) {
  RETURN_IF_ERROR(Send(request));
  const absl::Status received = Receive(kMaxManifestBytes, /*exact=*/false);
  if (absl::IsAlreadyExists(received)) return std::nullopt;
  RETURN_IF_ERROR(received);
  const absl::StatusOr<Manifest> manifest = DecodeManifest(payload_);
  if (!manifest.ok()) return Broken(manifest.status());
  size_t tensors = 0;
  for (const auto& [name, layout] : *manifest) tensors += layout.tensors.size();
  RETURN_IF_ERROR(Receive(tensors, /*exact=*/true));
  const std::string on_gpu = std::exchange(payload_, {});
  Snapshot outline;
  for (size_t next = 0; const auto& [name, layout] : *manifest) {
    State& state = outline[name];
    for (const TensorLayout& tensor : layout.tensors) {
      const Device device = on_gpu[next++] != 0 ? gpu.value_or(Device()) : Device();
      state.tensors.push_back({tensor.name, Tensor(nullptr, tensor.count, tensor.type, device)});
    }
    if (layout.metadata_bytes == 0) continue;
    RETURN_IF_ERROR(Receive(layout.metadata_bytes, /*exact=*/true));
    state.metadata = std::exchange(payload_, {});
  }
  return outline;
}

absl::StatusOr<std::vector<uint64_t>> DonorLink::FetchHashes(
    const Request& request, absl::FunctionRef<absl::Status()> meanwhile) {
  const Time start = Clock::now();
  RETURN_IF_ERROR(Send(request));
  const absl::Status own_part = meanwhile();
  RETURN_IF_ERROR(Receive(request.chunks.size() * sizeof(uint64_t), /*exact=*/true));
  RETURN_IF_ERROR(own_part);
  round_trip_ = std::min(round_trip_, Clock::now() - start);
  net::WireReader in(payload_);
  std::vector<uint64_t> hashes(request.chunks.size());
  for (uint64_t& hash : hashes) hash = in.Number<uint64_t>();
  return hashes;
}

absl::Status DonorLink::FetchBytes(
    const Request& request,
    absl::FunctionRef<absl::Status(const Chunk&, std::span<const std::byte>)> take) {
  const Time start = Clock::now();
  RETURN_IF_ERROR(Send(request));
  // After an error from `take` the rest is still received, so that the connection can be used
  // again.
  absl::Status taken;
  for (std::span<const Chunk> rest = request.chunks; !rest.empty();) {
    const std::span frame = rest.first(ChunksInFrame(rest));
    RETURN_IF_ERROR(Receive(SizeOf(frame), /*exact=*/true));
    std::span<const std::byte> bytes = net::BytesOf(payload_);
    for (const Chunk& chunk : frame) {
      if (taken.ok()) taken = take(chunk, bytes.first(chunk.bytes));
      bytes = bytes.subspan(chunk.bytes);
    }
    rest = rest.subspan(frame.size());
  }
  const std::chrono::duration<double> took = Clock::now() - start;
  round_trip_ = std::min(round_trip_, std::chrono::duration_cast<Duration>(took));
  sample_.bytes += SizeOf(request.chunks);
  sample_.busy += std::chrono::duration_cast<Duration>(took);
  sample_.round_trip = round_trip_;
  const auto asked = static_cast<double>(SizeOf(request.chunks));
  const double would_fit = asked * ((2 * round_trip_ + kQueueTime) / took);
  // A short request that was quick says nothing of the rate.
  if (would_fit < asked || would_fit > static_cast<double>(budget_)) {
    const auto now = static_cast<double>(budget_);
    budget_ = std::clamp(static_cast<size_t>(std::clamp(would_fit, now / 2, now * 2)), kBlockBytes,
                         kLargestBudget);
  }
  return taken;
}

absl::StatusOr<bool> DonorLink::FetchByNccl(Request request, collective::NcclGroup& nccl,
                                            absl::FunctionRef<Tensor(const Chunk&)> place) {
  request.ask = Request::Ask::kBytesByNccl;
  request.rank = nccl.spec().rank;
  absl::Status answer = Send(request);
  if (answer.ok()) {
    answer = Receive(sizeof(uint32_t) + request.chunks.size() * sizeof(uint64_t), /*exact=*/true);
  }
  if (absl::IsUnimplemented(answer)) return false;
  // With the connection gone, the donor may have sent what nobody will receive.
  if (!answer.ok()) return connection_.valid() ? answer : nccl.Fail(answer);
  net::WireReader in(payload_);
  const auto donor = static_cast<int>(in.Number<uint32_t>());
  std::vector<Tensor> runs;
  for (const Chunk& run : Joined(request.chunks)) runs.push_back(place(run));
  RETURN_IF_ERROR(nccl.Receive(runs, donor));
  std::vector<std::vector<Tensor>> arrived;
  arrived.reserve(request.chunks.size());
  for (const Chunk& chunk : request.chunks) arrived.push_back({place(chunk)});
  ASSIGN_OR_RETURN(const std::vector<uint64_t> hashes, HashesOf(arrived));
  for (const uint64_t hash : hashes) {
    if (hash != in.Number<uint64_t>()) return nccl.Fail(Damaged());
  }
  return true;
}

absl::Status DonorLink::Send(const Request& request) {
  if (!connection_.valid()) {
    // A donor whose port accepts the call may take any time to open the epoch.
    ASSIGN_OR_RETURN(connection_, net::ConnectToPeer(key_, donor_, cancellation_,
                                                     net::AdmissionWait::kUntilCancelled));
  }
  const std::string bytes = EncodeRequest(request);
  seed_ = ChecksumOf(net::BytesOf(bytes));
  const absl::Status sent =
      net::SendAll(connection_, net::BytesOf(bytes), cancellation_, Deadline());
  return sent.ok() ? sent : Broken(sent);
}

// AlreadyExists stands for the answer kSameOutline, and Unimplemented for kNotByNccl.
absl::Status DonorLink::Receive(size_t most, bool exact) {
  std::string header(kFrameHeaderBytes, '\0');
  absl::Status got =
      net::ReceiveAll(connection_, net::WritableBytesOf(header), cancellation_, Deadline());
  if (!got.ok()) return Broken(got);
  const absl::StatusOr<Frame> frame = DecodeFrame(header);
  if (!frame.ok() || frame->payload_bytes > most ||
      (exact && frame->answer == Frame::Answer::kData && frame->payload_bytes != most)) {
    return Damaged();
  }
  payload_.resize(frame->payload_bytes);
  got = net::ReceiveAll(connection_, net::WritableBytesOf(payload_), cancellation_, Deadline());
  if (!got.ok()) return Broken(got);
  if (FrameFor(frame->answer, net::BytesOf(payload_), seed_).checksum != frame->checksum) {
    return Damaged();
  }
  switch (frame->answer) {
    case Frame::Answer::kData:
      break;
    case Frame::Answer::kRoundOver:
      return absl::CancelledError(donor_.name() + " has left the round");
    case Frame::Answer::kSameOutline:
      return absl::AlreadyExistsError("the outline is the same");
    case Frame::Answer::kOtherOutline:
      return absl::FailedPreconditionError(donor_.name() + " lists its state differently");
    case Frame::Answer::kNotByNccl:
      return absl::UnimplementedError(donor_.name() + " cannot send that by NCCL");
  }
  return absl::OkStatus();
}

absl::Status DonorLink::Damaged() {
  return Broken(absl::DataLossError("the state arrived damaged; check the network"));
}

absl::Status DonorLink::Broken(const absl::Status& why) {
  connection_ = {};
  return cancellation_.cancelled() ? cancellation_.status() : net::LinkError(donor_, why);
}

}  // namespace lightship::client
