#pragma once

namespace grpc {
class ChannelArguments;
}

namespace lightship::net {

// Has a channel's sockets go through HideFromChildren.
void HideChannelFromChildren(grpc::ChannelArguments& arguments);

}  // namespace lightship::net
