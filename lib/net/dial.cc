#include "lib/net/dial.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "absl/strings/str_cat.h"
#include "lib/net/grpc_fork.h"

namespace lightship::net {

Target::Target(const Address& configured)
    : address(configured), name(configured.is_unix() ? "localhost" : configured.host) {
  // A final dot spares the resolver its list of domains, and is in no certificate.
  if (name.ends_with('.')) name.pop_back();
}

Target Target::RedirectedTo(const Address& leader) const {
  Target next(leader);
  if (!leader.is_unix() && !leader.is_name() && Address{.host = name}.is_name()) next.name = name;
  return next;
}

Target Target::At(const Address& number) const {
  Target resolved = *this;
  resolved.address = number;
  return resolved;
}

std::string Target::ToString() const {
  if (address.is_unix() || name == address.host) return address.ToString();
  return absl::StrCat(name, " at ", address.ToString());
}

std::shared_ptr<grpc::Channel> Dial(const Target& target, const TlsKeys& tls, int max_message_bytes,
                                    Duration connect_timeout) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  // Despite its name, this is how long gRPC gives one connection to come up.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS,
                   static_cast<int>(connect_timeout / std::chrono::milliseconds(1)));
  arguments.SetMaxReceiveMessageSize(max_message_bytes);
  HideChannelFromChildren(arguments);
  const Address& address = target.address;
  if (tls.any() && target.name != address.host) {
    arguments.SetSslTargetNameOverride(target.name);
  } else if (!address.is_unix() && target.name != address.host) {
    // A service mesh routes by the name.
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, absl::StrCat(target.name, ":", address.port));
  }
  return grpc::CreateCustomChannel(
      address.is_unix() ? address.ToString() : "dns:///" + address.ToString(),
      tls.any() ? grpc::SslCredentials({tls.ca, tls.key, tls.cert})
                : grpc::InsecureChannelCredentials(),
      arguments);
}

}  // namespace lightship::net
