#include "lib/collective/gloo/transport.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "lib/base/invariant.h"
#include "lib/base/resources.h"

namespace lightship::collective {
namespace {

net::Descriptor ValueOrThrow(absl::StatusOr<net::Descriptor> descriptor) {
  if (!descriptor.ok()) throw TransportError(descriptor.status());
  return *std::move(descriptor);
}

[[noreturn]] void ThrowLinkError(const net::Peer& peer, const absl::Status& cause) {
  throw TransportError(net::LinkError(peer, cause));
}

// What is left of a header and its payload after `moved` bytes.
std::array<iovec, 2> Remainder(EncodedFrame& header, std::span<std::byte> payload, size_t moved) {
  const size_t of_header = std::min(moved, header.size());
  const std::span<std::byte> rest = payload.subspan(moved - of_header);
  return {{{header.data() + of_header, header.size() - of_header},
           {rest.data(), std::min(rest.size(), net::kMaxBytesPerCall)}}};
}

}  // namespace

Transport::Transport(net::DataPort& data_port, const GroupSpec& spec,
                     const net::Cancellation& cancellation)
    : data_port_(data_port),
      spec_(spec),
      cancellation_(cancellation),
      incoming_(std::make_shared<net::Descriptor>(ValueOrThrow(net::MakeEvent()))) {
  if (spec.flows != nullptr) spreader_.emplace(spec.flows);
}

void Transport::ConnectEarly(std::span<const int> peers) {
  std::vector<Link*> dialled;
  for (const int peer : peers) {
    if (Find(peer) != nullptr) continue;
    if (Link& link = Add(peer); peer > spec_.rank) dialled.push_back(&link);
  }
  std::vector<absl::Status> results(dialled.size());
  {
    std::vector<std::thread> threads;
    threads.reserve(dialled.size());
    const absl::Cleanup join = [&] { std::ranges::for_each(threads, &std::thread::join); };
    for (size_t i = 0; i < dialled.size(); ++i) {
      const auto dial = [&, i] {
        results[i] = base::CatchAsStatus([&] { return dialled[i]->bytes->Connect(cancellation_); });
      };
      // This thread takes the last, and any for which no other is to be had.
      absl::StatusOr<std::thread> thread;
      if (i + 1 < dialled.size()) thread = base::StartThread("lightship-dial", dial);
      thread.ok() ? threads.push_back(*std::move(thread)) : dial();
    }
  }
  for (absl::Status& result : results) {
    if (!result.ok()) throw TransportError(std::move(result));
  }
}

void Transport::Begin(CallPosition position, const Signature& call) {
  position_ = position;
  call_ = call;
}

void Transport::Send(int peer, std::span<std::byte> payload, Completions& done) {
  Link& link = Connect(peer);
  link.out.queue.push_back({Encode(FrameFor(payload)), payload, &done});
  Advance(link, link.out);  // So that the peer has it while the caller computes.
}

void Transport::Receive(int peer, std::span<std::byte> payload, Completions& done) {
  Connect(peer).in.queue.push_back({{}, payload, &done});
}

void Transport::Wait(Completions& done) {
  while (true) {
    if (cancellation_.cancelled()) throw TransportError(cancellation_.status());
    if (done.count > 0) break;
    bool advanced = false;
    for (Link& link : links_) {
      advanced |= Advance(link, link.out);
      advanced |= Advance(link, link.in);
    }
    if (!advanced) Poll();
  }
  --done.count;
}

std::optional<Duration> Transport::LongestRoundTrip() const {
  std::optional<Duration> longest;
  for (const Link& link : links_) longest = std::max(longest, link.bytes->RoundTrip());
  return longest;
}

Transport::Link& Transport::Connect(int peer) {
  if (Link* link = Find(peer)) return *link;
  ConnectEarly({&peer, 1});
  return links_.back();
}

Transport::Link* Transport::Find(int peer) {
  for (Link& link : links_) {
    if (link.remote->index == peer) return &link;
  }
  return nullptr;
}

Transport::Link& Transport::Add(int peer) {
  const auto remote = std::ranges::find(spec_.peers, peer, &GroupPeer::index);
  INVARIANT(remote != spec_.peers.end());
  Link& link = links_.emplace_back(
      Link{.remote = &*remote,
           .bytes = std::make_unique<net::StripedLink>(data_port_, spec_.key, remote->peer,
                                                       spreader_.has_value(), incoming_)});
  if (spreader_ && !remote->peer.on_this_machine) spreader_->Add(*link.bytes);
  return link;
}

// Moves what it can of one message, and says whether that was anything. A socket is read only into
// a queued message: TCP holds back a peer that is ahead, and the end of a stream that nobody is
// waiting on goes unnoticed.
bool Transport::Advance(Link& link, Stream& stream) {
  if (stream.queue.empty() || stream.blocked) return false;
  const bool sending = &stream == &link.out;
  Message& message = stream.queue.front();
  std::array<iovec, 2> parts = Remainder(message.header, message.payload, message.moved);
  const absl::StatusOr<size_t> result =
      sending ? link.bytes->Send(parts) : link.bytes->Receive(parts);
  if (!result.ok()) ThrowLinkError(link.remote->peer, result.status());
  const size_t moved = *result;
  stream.blocked = moved < parts[0].iov_len + parts[1].iov_len;
  message.moved += moved;
  if (!sending && spec_.bytes_received != nullptr) *spec_.bytes_received += moved;
  if (!sending && parts[0].iov_len > 0 && message.moved >= kFrameSize) CheckHeader(link, message);
  if (message.moved == kFrameSize + message.payload.size()) {
    ++message.done->count;
    message.done->last_peer = link.remote->index;
    stream.queue.pop_front();
  }
  return moved > 0;
}

void Transport::CheckHeader(Link& link, const Message& message) {
  const net::Peer& peer = link.remote->peer;
  const Frame expected = FrameFor(message.payload);
  const absl::StatusOr<Frame> frame = DecodeFrame(message.header);
  if (!frame.ok()) ThrowLinkError(peer, frame.status());
  if (*frame == expected) return;
  const absl::Status status = CompareFrames(expected, spec_.key.self, *frame, peer.name());
  if (!absl::IsFailedPrecondition(status)) ThrowLinkError(peer, status);
  // The peer may have connected just after this rank last tried to send. Without this rank's header
  // it would not see the mismatch for itself, and would wait to be cancelled.
  if (!link.out.queue.empty()) {
    Message& own = link.out.queue.front();
    link.bytes->Send(Remainder(own.header, own.payload, own.moved)).IgnoreError();
  }
  throw TransportError(status);
}

void Transport::Poll() {
  if (spreader_) spreader_->Update();
  polled_.clear();
  for (const Link& link : links_) {
    polled_.push_back(
        {.fd = link.in.queue.empty() ? -1 : link.bytes->receive_socket(), .events = POLLIN});
    polled_.push_back(
        {.fd = link.out.queue.empty() ? -1 : link.bytes->send_socket(), .events = POLLOUT});
  }
  polled_.push_back({.fd = cancellation_.fd(), .events = POLLIN});
  polled_.push_back({.fd = incoming_->get(), .events = POLLIN});
  if (poll(polled_.data(), polled_.size(), -1) < 0 && errno != EINTR) {
    throw TransportError(net::SystemError("poll", errno));
  }

  const bool incoming = polled_.back().revents != 0;
  if (incoming) net::Drain(*incoming_);
  for (size_t i = 0; i < links_.size(); ++i) {
    Link& link = links_[i];
    // An error or a hang-up unblocks too, so that the next attempt reports it.
    if (incoming || polled_[2 * i].revents != 0) link.in.blocked = false;
    if (incoming || polled_[2 * i + 1].revents != 0) link.out.blocked = false;
  }
}

}  // namespace lightship::collective
