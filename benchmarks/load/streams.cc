#include "benchmarks/load/streams.h"

#include <grpcpp/channel.h>

#include <utility>

#include "lib/base/invariant.h"
#include "lib/net/dial.h"
#include "lib/protocol/common/limits.h"
#include "lightship/v1/session.grpc.pb.h"

namespace lightship::load {

struct Streams::Stream {
  std::shared_ptr<grpc::Channel> channel;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::SessionRequest, v1::SessionResponse>> call;
  std::function<void(bool)> on_started, on_read, on_written;
  v1::SessionRequest outgoing;
  v1::SessionResponse incoming;
  bool writable = false;
  bool abandoned = false;
};

Streams::Streams(const net::Address& server, size_t count, Handler handler)
    : handler_(std::move(handler)) {
  for (size_t index = 0; index < count; ++index) {
    Stream& stream = *streams_.emplace_back(std::make_unique<Stream>());
    stream.on_written = [this, &stream, index](bool ok) {
      INVARIANT(ok || stream.abandoned);
      stream.writable = ok;
      Flush(index);
    };
    stream.on_read = [this, &stream, index](bool ok) {
      if (stream.abandoned) return;
      INVARIANT(ok);
      handler_(index, stream.incoming);
      stream.call->Read(&stream.incoming, &stream.on_read);
    };
    stream.on_started = [&stream](bool ok) {
      stream.on_written(ok);
      stream.call->Read(&stream.incoming, &stream.on_read);
    };
    stream.channel = net::Dial(net::Target(server), {}, protocol::kMaxMessageBytes);
    stream.call = v1::LighthouseService::NewStub(stream.channel)
                      ->AsyncSession(&stream.context, &queue_, &stream.on_started);
  }
}

Streams::~Streams() {
  for (const auto& stream : streams_) stream->context.TryCancel();
  queue_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) {
  }
}

v1::RankMessage& Streams::Add(size_t stream) { return *streams_[stream]->outgoing.add_messages(); }

void Streams::Flush(size_t index) {
  Stream& stream = *streams_[index];
  if (!stream.writable || stream.outgoing.messages().empty()) return;
  stream.writable = false;
  stream.call->Write(stream.outgoing, &stream.on_written);
  stream.outgoing.Clear();
}

void Streams::Abandon(size_t stream) { streams_[stream]->abandoned = true; }

void Streams::RunOne(Time deadline) {
  void* tag = nullptr;
  bool ok = false;
  const auto until = std::chrono::system_clock::now() + (deadline - Clock::now());
  if (queue_.AsyncNext(&tag, &ok, until) == grpc::CompletionQueue::GOT_EVENT) {
    (*static_cast<std::function<void(bool)>*>(tag))(ok);
  }
}

}  // namespace lightship::load
