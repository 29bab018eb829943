#include "tests/server/raw_client.h"

#include <grpcpp/create_channel.h>

#include <deque>
#include <stdexcept>
#include <utility>

#include "lib/protocol/common/limits.h"
#include "lightship/v1/session.grpc.pb.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

constexpr uint64_t kHourMs = 3'600'000;

v1::RankMessage OnChannel(uint64_t channel) {
  v1::RankMessage message;
  message.set_channel(channel);
  return message;
}

grpc::ChannelArguments Arguments() {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 100);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // The window stays small, so that not reading soon holds the server up.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetMaxReceiveMessageSize(protocol::kMaxMessageBytes);
  return arguments;
}

}  // namespace

struct RawClient::Impl {
  std::unique_ptr<v1::LighthouseService::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::SessionRequest, v1::SessionResponse>> stream;
  std::deque<v1::Delivery> received;
  v1::Plan plan;
  uint64_t round = 0;
};

RawClient::RawClient(const std::string& address) : impl_(std::make_unique<Impl>()) {
  impl_->stub = v1::LighthouseService::NewStub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), Arguments()));
  impl_->context.set_deadline(std::chrono::system_clock::now() + kPatience);
  impl_->stream = impl_->stub->Session(&impl_->context);
}

RawClient::~RawClient() { impl_->context.TryCancel(); }

void RawClient::Send(const v1::SessionRequest& request) { impl_->stream->Write(request); }

void RawClient::Send(const std::vector<v1::RankMessage>& messages) {
  v1::SessionRequest request;
  request.mutable_messages()->Add(messages.begin(), messages.end());
  Send(request);
}

v1::Delivery RawClient::Next() {
  while (impl_->received.empty()) {
    v1::SessionResponse response;
    if (!impl_->stream->Read(&response)) {
      throw std::runtime_error("the stream has ended: " + Finish().ToString());
    }
    impl_->received.assign(response.deliveries().begin(), response.deliveries().end());
  }
  v1::Delivery delivery = std::move(impl_->received.front());
  impl_->received.pop_front();
  return delivery;
}

v1::Delivery RawClient::Await(v1::LighthouseMessage::BodyCase body) {
  while (true) {
    v1::Delivery delivery = Next();
    if (delivery.message().body_case() == body) return delivery;
  }
}

absl::Status RawClient::Finish() {
  v1::SessionResponse skipped;
  while (impl_->stream->Read(&skipped)) {
  }
  const grpc::Status status = impl_->stream->Finish();
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

void RawClient::FormJob(const std::string& job, uint32_t replicas) {
  std::vector<v1::RankMessage> hellos;
  std::vector<v1::RankMessage> joins;
  for (uint64_t channel = 1; channel <= replicas; ++channel) {
    hellos.push_back(Hello(channel, job, replicas));
    joins.emplace_back(OnChannel(channel)).mutable_report()->mutable_join();
  }
  Send(hellos);
  for (uint32_t i = 0; i < replicas; ++i) Await(v1::LighthouseMessage::kWelcome);
  Send(joins);
  for (uint32_t i = 0; i < replicas; ++i) {
    impl_->plan = Await(v1::LighthouseMessage::kQuorum).message().quorum().plan();
  }
}

v1::Delivery RawClient::CommitRound() {
  std::vector<v1::RankMessage> votes;
  for (uint64_t channel = 1; channel <= impl_->plan.members(); ++channel) {
    v1::Report& report = *votes.emplace_back(OnChannel(channel)).mutable_report();
    report.set_history(impl_->plan.history());
    report.set_epoch(impl_->plan.epoch());
    report.set_round(impl_->round);
    report.mutable_vote()->set_yes(true);
  }
  ++impl_->round;
  Send(votes);
  return Await(v1::LighthouseMessage::kVerdict);
}

v1::RankMessage Hello(uint64_t channel, const std::string& job, uint32_t min_replicas) {
  v1::RankMessage message = OnChannel(channel);
  v1::Hello& hello = *message.mutable_hello();
  hello.set_protocol_version(protocol::kProtocolVersion);
  hello.set_job(job);
  hello.set_replica("r" + std::to_string(channel));
  hello.mutable_endpoint()->set_incarnation(channel);
  hello.mutable_endpoint()->set_address("127.0.0.1:1");
  v1::Settings& settings = *hello.mutable_settings();
  settings.set_ranks_per_replica(1);
  settings.set_min_replicas(min_replicas);
  settings.set_max_replicas(min_replicas);
  settings.set_batches_per_replica(1);
  settings.set_heartbeat_timeout_ms(kHourMs);
  settings.set_straggler_timeout_ms(kHourMs);
  settings.set_max_retries(10);
  return message;
}

v1::RankMessage Heartbeat(uint64_t channel) {
  v1::RankMessage message = OnChannel(channel);
  message.mutable_report()->set_heartbeat(true);
  return message;
}

v1::RankMessage Hangup(uint64_t channel) {
  v1::RankMessage message = OnChannel(channel);
  message.mutable_hangup();
  return message;
}

}  // namespace lightship::test
