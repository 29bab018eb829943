#pragma once

#include <cstdint>

namespace grpc {
class ResourceQuota;
class ServerBuilder;
}  // namespace grpc

namespace lightship::server {

// Whether a server offers gRPC's reflection service, with which tools such as grpcurl list and
// describe its services.
enum class Reflection : uint8_t { kOff, kOn };

// Every ServerBuilder needs this call: once gRPC's reflection library is linked, it adds itself to
// every server in the process. `quota` must be the builder's resource quota.
void ConfigureReflection(Reflection reflection, grpc::ServerBuilder& builder,
                         grpc::ResourceQuota& quota);

}  // namespace lightship::server
