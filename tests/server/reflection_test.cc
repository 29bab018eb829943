// Which servers offer reflection, and its limits.
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <chrono>
#include <list>
#include <string>

#include "server/health/health_server.h"
#include "server/lighthouse/server.h"
#include "server/sidecar/server.h"
#include "tests/support/loopback.h"
#include "tests/support/probe.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::server {
namespace {

// One reflection stream, which stays open until it is destroyed. Its messages are plain bytes here,
// so that the test does not share the server's copy of the protocol.
class ReflectionStream {
 public:
  explicit ReflectionStream(const std::string& address) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    grpc::GenericStub stub(
        grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
    context_.set_deadline(std::chrono::system_clock::now() + test::kPatience);
    call_ = stub.PrepareCall(
        &context_, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", &queue_);
    call_->StartCall(this);
    Await();
  }

  // The serialised response, in which the services' names are plain text.
  absl::StatusOr<std::string> ListServices() {
    return Ask({0x3a, 0});  // Field 7, list_services, set to "".
  }

  absl::StatusOr<std::string> Ask(const std::string& request) {
    grpc::Slice bytes(request);
    grpc::ByteBuffer message(&bytes, 1);
    call_->Write(message, this);
    Await();
    call_->Read(&message, this);
    if (Await() && message.DumpToSingleSlice(&bytes).ok())
      return std::string(bytes.begin(), bytes.end());
    grpc::Status status;
    call_->Finish(&status, this);
    Await();
    return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  }

 private:
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
};

TEST(ReflectionTest, ALighthouseServes64StreamsAndStopsWithThemOpen) {
  auto lighthouse = test::Require(LighthouseServer::Start({}));
  const std::string address = lighthouse->address();
  std::list<ReflectionStream> streams;
  for (int i = 0; i < 64; ++i) {
    ASSERT_THAT(test::Require(streams.emplace_back(address).ListServices()),
                testing::HasSubstr("lightship.v1.LighthouseService"));
  }
  EXPECT_THAT(ReflectionStream(address).ListServices(),
              test::Fails(absl::StatusCode::kResourceExhausted, ""));
  EXPECT_TRUE(test::Require(test::Probe(address, "lightship.v1.LighthouseService")));

  streams.pop_back();
  test::Await("a closed stream to make room",
              [&] { return ReflectionStream(address).ListServices().ok(); });
  lighthouse.reset();
  EXPECT_FALSE(streams.front().ListServices().ok());
}

TEST(ReflectionTest, ALongRequestIsNotEchoed) {
  const auto lighthouse = test::Require(LighthouseServer::Start({}));
  // Field 7 again, with 2,048 bytes.
  const std::string request = std::string("\x3a\x80\x10") + std::string(2048, 'x');
  EXPECT_THAT(ReflectionStream(lighthouse->address()).Ask(request),
              test::Fails(absl::StatusCode::kInvalidArgument, "too long"));
}

TEST(ReflectionTest, TheHealthPortAndTheSidecarHaveNone) {
  const test::ReservedPort lighthouse;
  const auto sidecar = test::Require(SidecarServer::Start({.lighthouse = lighthouse.address()}));
  const auto health = test::Require(HealthServer::Start("127.0.0.1:0", Clock::now));
  for (const std::string& address : {sidecar->address(), health->address()}) {
    EXPECT_THAT(ReflectionStream(address).ListServices(),
                test::Fails(absl::StatusCode::kUnimplemented, ""));
  }
}

}  // namespace
}  // namespace lightship::server
