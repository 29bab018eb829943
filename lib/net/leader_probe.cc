#include "lib/net/leader_probe.h"

#include <grpcpp/channel.h>

#include <utility>

#include "lib/net/dial.h"
#include "lightship/v1/session.grpc.pb.h"

namespace lightship::net {
namespace {
constexpr std::chrono::seconds kTimeToAnswerAScout{1};
}

LeaderProbe::LeaderProbe(const Uplink::Settings& settings, v1::Hello hello,
                         std::function<void(const std::string&)> found)
    : settings_(settings) {
  hello.set_scout(true);
  hello.set_may_relocate(false);
  *question_.add_messages()->mutable_hello() = std::move(hello);
  thread_ = std::thread([this, found = std::move(found)] {
    for (const Address& address : settings_.addresses) {
      const std::string leader = Ask(address);
      if (leader.empty()) continue;
      found(leader);
      break;
    }
    done_ = true;
  });
}

LeaderProbe::~LeaderProbe() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    if (asking_ != nullptr) asking_->TryCancel();
  }
  thread_.join();
}

std::string LeaderProbe::Ask(const Address& address) {
  const absl::StatusOr<TlsKeys> tls = LoadTls(settings_.tls);
  if (!tls.ok()) return "";
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kTimeToAnswerAScout);
  std::unique_lock lock(mutex_);
  if (stopping_) return "";
  asking_ = &context;
  lock.unlock();

  const auto stub =
      v1::LighthouseService::NewStub(Dial(Target(address), *tls, settings_.max_message_bytes));
  const auto call = stub->Session(&context);
  v1::SessionResponse answer;
  const bool answered = call->Write(question_) && call->Read(&answer);
  context.TryCancel();
  (void)call->Finish();
  lock.lock();
  asking_ = nullptr;
  if (!answered || answer.deliveries().empty()) return "";
  return answer.deliveries(0).message().redirect().address();
}

}  // namespace lightship::net
