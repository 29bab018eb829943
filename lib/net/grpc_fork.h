#pragma once

namespace grpc {
class ChannelArguments;
}

namespace lightship::net {

// Arranges for HideFromChildren to be called on each socket of a channel made with `arguments`.
void HideChannelFromChildren(grpc::ChannelArguments& arguments);

}  // namespace lightship::net
