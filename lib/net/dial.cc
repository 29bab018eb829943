#include "lib/net/dial.h"

#include <arpa/inet.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "lib/net/grpc_fork.h"

namespace lightship::net {

Target::Target(const Address& configured)
    : address(configured), name(configured.is_unix() ? "localhost" : configured.host) {}

Target Target::RedirectedTo(const Address& leader) const {
  const auto numeric = [](const std::string& host) {
    in6_addr number = {};
    return inet_pton(AF_INET, host.c_str(), &number) == 1 ||
           inet_pton(AF_INET6, host.c_str(), &number) == 1;
  };
  Target next(leader);
  if (numeric(next.name) && !numeric(name)) next.name = name;
  return next;
}

std::shared_ptr<grpc::Channel> Dial(const Target& target, const TlsKeys& tls,
                                    int max_message_bytes) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetMaxReceiveMessageSize(max_message_bytes);
  HideChannelFromChildren(arguments);
  const Address& address = target.address;
  if (tls.any() && target.name != address.host) arguments.SetSslTargetNameOverride(target.name);
  return grpc::CreateCustomChannel(
      address.is_unix() ? address.ToString() : "dns:///" + address.ToString(),
      tls.any() ? grpc::SslCredentials({tls.ca, tls.key, tls.cert})
                : grpc::InsecureChannelCredentials(),
      arguments);
}

}  // namespace lightship::net
