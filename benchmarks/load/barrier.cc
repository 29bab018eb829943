#include "benchmarks/load/barrier.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <iostream>

#include "lib/base/invariant.h"
#include "lightship/v1/session.grpc.pb.h"

namespace lightship::load {
namespace {

struct BarrierCall {
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<v1::SessionResponse, v1::SessionRequest> wire{&context};
  v1::SessionRequest incoming;
  std::function<void()> on_connected, on_read, on_written;
};

}  // namespace

void ServeBarrier(size_t streams) {
  v1::LighthouseService::AsyncService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterService(&service);
  // The lighthouse has the same settings.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  INVARIANT(server != nullptr);
  std::cout << "listening on 127.0.0.1:" << port << '\n' << std::flush;

  std::vector<BarrierCall> calls(streams);
  v1::SessionResponse answer;
  answer.add_deliveries()->add_channels(1);
  size_t arrived = 0;
  size_t writing = 0;
  const auto release_if_due = [&] {
    if (arrived < streams || writing > 0) return;
    arrived = 0;
    writing = streams;
    for (BarrierCall& call : calls) call.wire.Write(answer, &call.on_written);
  };
  for (BarrierCall& call : calls) {
    call.on_connected = [&] { call.wire.Read(&call.incoming, &call.on_read); };
    call.on_read = [&] {
      ++arrived;
      release_if_due();
      call.wire.Read(&call.incoming, &call.on_read);
    };
    call.on_written = [&] {
      --writing;
      release_if_due();
    };
    service.RequestSession(&call.context, &call.wire, queue.get(), queue.get(), &call.on_connected);
  }
  for (;;) {
    void* tag = nullptr;
    bool ok = false;
    if (queue->Next(&tag, &ok) && ok) (*static_cast<std::function<void()>*>(tag))();
  }
}

BarrierClients::BarrierClients(const net::Address& server, size_t count)
    : streams_(server, count, [this](size_t stream, const v1::SessionResponse&) {
        if (stream == 0) ++rounds_;
        Arrive(stream);
      }) {
  for (size_t stream = 0; stream < count; ++stream) Arrive(stream);
}

void BarrierClients::Arrive(size_t stream) {
  streams_.Add(stream).set_channel(1);
  streams_.Flush(stream);
}

void BarrierClients::RunRound() {
  for (const uint64_t before = rounds_; rounds_ == before;) {
    streams_.RunOne(Clock::now() + std::chrono::seconds(1));
  }
}

}  // namespace lightship::load
