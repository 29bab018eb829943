#include "tests/support/proxied_ports.h"

#include <grpcpp/grpcpp.h>

#include <map>
#include <stdexcept>
#include <thread>
#include <utility>

#include "lib/base/mutex.h"
#include "lib/net/address.h"
#include "lightship/v1/session.grpc.pb.h"
#include "tests/support/wait.h"

namespace lightship::test {

class ProxiedPorts::Relay final : public v1::LighthouseService::Service {
 public:
  explicit Relay(const std::string& lighthouse) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    stub_ = v1::LighthouseService::NewStub(
        grpc::CreateCustomChannel(lighthouse, grpc::InsecureChannelCredentials(), arguments));
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    server_ = builder.RegisterService(this).BuildAndStart();
    if (!server_) throw std::runtime_error("the relay cannot listen");
    address_ = "127.0.0.1:" + std::to_string(port);
  }

  ~Relay() override { server_->Shutdown(std::chrono::system_clock::now()); }

  const std::string& address() const { return address_; }

  TcpProxy* Find(const std::string& replica, int rank) {
    const base::MutexLock lock(mutex_);
    const auto found = latest_.find({replica, rank});
    return found == latest_.end() ? nullptr : found->second;
  }

 private:
  grpc::Status Session(
      grpc::ServerContext* rank_context,
      grpc::ServerReaderWriter<v1::SessionResponse, v1::SessionRequest>* rank) override {
    // As a lighthouse does, this ends an empty session at once.
    v1::SessionRequest request;
    if (!rank->Read(&request) || request.messages().empty()) return grpc::Status::OK;
    grpc::ClientContext context;
    const auto lighthouse = stub_->Session(&context);
    std::thread replies([&] {
      for (v1::SessionResponse response; lighthouse->Read(&response);) rank->Write(response);
      rank_context->TryCancel();
    });
    do {
      for (v1::RankMessage& message : *request.mutable_messages()) {
        if (message.has_hello()) Divert(*message.mutable_hello());
      }
      lighthouse->Write(request);
    } while (rank->Read(&request));
    context.TryCancel();
    replies.join();
    return lighthouse->Finish();
  }

  void Divert(v1::Hello& hello) {
    const base::MutexLock lock(mutex_);
    std::unique_ptr<TcpProxy>& proxy = by_incarnation_[hello.endpoint().incarnation()];
    if (!proxy) {
      proxy =
          std::make_unique<TcpProxy>(Require(net::ParseAddress(hello.endpoint().address())).port);
      latest_[{hello.replica(), static_cast<int>(hello.rank())}] = proxy.get();
    }
    hello.mutable_endpoint()->set_address(proxy->address());
  }

  std::unique_ptr<v1::LighthouseService::Stub> stub_;
  base::Mutex mutex_;
  std::map<uint64_t, std::unique_ptr<TcpProxy>> by_incarnation_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<std::string, int>, TcpProxy*> latest_ ABSL_GUARDED_BY(mutex_);
  std::string address_;
  std::unique_ptr<grpc::Server> server_;
};

ProxiedPorts::ProxiedPorts(const std::string& lighthouse)
    : relay_(std::make_unique<Relay>(lighthouse)) {}

ProxiedPorts::~ProxiedPorts() = default;

const std::string& ProxiedPorts::address() const { return relay_->address(); }

TcpProxy& ProxiedPorts::proxy(const std::string& replica, int rank) {
  Await(replica + " to reach the relay", [&] { return relay_->Find(replica, rank) != nullptr; });
  return *relay_->Find(replica, rank);
}

}  // namespace lightship::test
