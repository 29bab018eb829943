#include "lib/collective/gloo/context.h"

#include <gloo/context.h>
#include <gloo/transport/context.h>
#include <gloo/transport/pair.h>
#include <gloo/transport/unbound_buffer.h>

#include "lib/base/invariant.h"

namespace lightship::collective {
namespace {

using gloo::transport::UnboundBuffer;

[[noreturn]] void Unsupported() {
  throw TransportError(absl::UnimplementedError(
      "this version of Gloo uses a part of its transport interface that Lightship lacks"));
}

// Slots go unused, because a group runs one collective at a time. So do timeouts: the lighthouse
// decides who is too slow, and its verdict cancels the wait.
class Buffer : public UnboundBuffer {
 public:
  Buffer(Transport& transport, void* data, size_t bytes)
      : UnboundBuffer(data, bytes), transport_(transport) {}

  void send(int peer, uint64_t /*slot*/, size_t offset, size_t bytes) override {
    transport_.Send(peer, Range(offset, bytes), sent_);
  }
  void recv(int peer, uint64_t /*slot*/, size_t offset, size_t bytes) override {
    transport_.Receive(peer, Range(offset, bytes), received_);
  }
  bool waitSend(int* peer, std::chrono::milliseconds) override { return Wait(sent_, peer); }
  bool waitRecv(int* peer, std::chrono::milliseconds) override { return Wait(received_, peer); }

  void recv(std::vector<int>, uint64_t, size_t, size_t) override { Unsupported(); }
  void abortWaitSend() override { Unsupported(); }
  void abortWaitRecv() override { Unsupported(); }

 private:
  std::span<std::byte> Range(size_t offset, size_t bytes) const {
    if (bytes == kUnspecifiedByteCount) bytes = size - offset;
    INVARIANT(offset <= size && bytes <= size - offset);
    return {static_cast<std::byte*>(ptr) + offset, bytes};
  }

  bool Wait(Completions& done, int* peer) {
    transport_.Wait(done);
    if (peer != nullptr) *peer = done.last_peer;
    return true;
  }

  Transport& transport_;
  Completions sent_;
  Completions received_;
};

// The algorithms only check that a peer's pair exists.
class InertPair : public gloo::transport::Pair {
  using BoundBuffer = std::unique_ptr<gloo::transport::Buffer>;

  const gloo::transport::Address& address() const override { Unsupported(); }
  void connect(const std::vector<char>&) override { Unsupported(); }
  void close() override { Unsupported(); }
  void setSync(bool, bool) override { Unsupported(); }
  BoundBuffer createSendBuffer(int, void*, size_t) override { Unsupported(); }
  BoundBuffer createRecvBuffer(int, void*, size_t) override { Unsupported(); }
  void send(UnboundBuffer*, uint64_t, size_t, size_t) override { Unsupported(); }
  void recv(UnboundBuffer*, uint64_t, size_t, size_t) override { Unsupported(); }
  // Only a Gloo from 2024 or later has this, and nothing tells its releases apart.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Winconsistent-missing-override"
  virtual bool isConnected() { return true; }  // NOLINT(readability-identifier-naming)
#pragma GCC diagnostic pop
};

class TransportContext : public gloo::transport::Context {
 public:
  TransportContext(Transport& transport, const GroupSpec& spec)
      : Context(spec.rank, spec.size), transport_(transport) {
    for (const GroupPeer& remote : spec.peers) {
      pairs_.at(remote.index) = std::make_unique<InertPair>();
    }
  }

  std::unique_ptr<gloo::transport::Pair>& createPair(int) override { Unsupported(); }

  std::unique_ptr<UnboundBuffer> createUnboundBuffer(void* data, size_t bytes) override {
    return std::make_unique<Buffer>(transport_, data, bytes);
  }

 private:
  Transport& transport_;
};

class GroupContext : public gloo::Context {
 public:
  GroupContext(Transport& transport, const GroupSpec& spec) : Context(spec.rank, spec.size) {
    transportContext_ = std::make_shared<TransportContext>(transport, spec);
  }
};

}  // namespace

std::shared_ptr<gloo::Context> MakeGlooContext(Transport& transport, const GroupSpec& spec) {
  return std::make_shared<GroupContext>(transport, spec);
}

}  // namespace lightship::collective
