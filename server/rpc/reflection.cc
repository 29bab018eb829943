#include "server/rpc/reflection.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/impl/server_builder_option.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>

#include <memory>
#include <string>
#include <vector>

namespace lightship::server {
namespace {

using grpc::reflection::ProtoServerReflectionPlugin;

// The service is synchronous, so each open stream holds a thread, and it asks for no token. gRPC
// refuses further streams with RESOURCE_EXHAUSTED.
constexpr int kMostReflectionStreams = 64;

class RemoveReflectionPlugin final : public grpc::ServerBuilderOption {
 public:
  void UpdateArguments(grpc::ChannelArguments*) override {}

  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    const std::string name = ProtoServerReflectionPlugin().name();
    std::erase_if(*plugins, [&](const auto& plugin) { return plugin->name() == name; });
  }
};

}  // namespace

void ConfigureReflection(Reflection reflection, grpc::ServerBuilder& builder,
                         grpc::ResourceQuota& quota) {
  if (reflection == Reflection::kOff) {
    builder.SetOption(std::make_unique<RemoveReflectionPlugin>());
  } else {
    // One more thread waits for the next call. Our own services take none of these.
    quota.SetMaxThreads(kMostReflectionStreams + 1);
  }
}

}  // namespace lightship::server
