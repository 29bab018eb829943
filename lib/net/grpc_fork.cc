#include "lib/net/grpc_fork.h"

#include <grpc/support/sync.h>
#include <grpcpp/support/channel_arguments.h>
#include <grpcpp/version_info.h>

#include "lib/net/fork.h"

// The releases in which src/core/lib/iomgr/socket_mutator.h is known to match the layout below.
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR >= 51 && GRPC_CPP_VERSION_MINOR <= 86

// A socket mutator is the only way to learn a channel's descriptor. SetSocketMutator is public, but
// gRPC does not install the header that lays out its argument, so the layout is restated here.
struct grpc_socket_mutator_vtable {
  bool (*mutate_fd)(int fd, grpc_socket_mutator* mutator);
  int (*compare)(grpc_socket_mutator* a, grpc_socket_mutator* b);
  void (*destroy)(grpc_socket_mutator* mutator);
  void (*mutate_fd_2)();  // Optional.
};

struct grpc_socket_mutator {
  const grpc_socket_mutator_vtable* vtable;
  gpr_refcount refcount;
};

namespace lightship::net {
namespace {

constexpr grpc_socket_mutator_vtable kHider = {
    .mutate_fd =
        [](int fd, grpc_socket_mutator*) {
          HideFromChildren(fd);
          return true;
        },
    .compare = [](grpc_socket_mutator*, grpc_socket_mutator*) { return 0; },  // All are alike.
    .destroy = [](grpc_socket_mutator* mutator) { delete mutator; },
};

}  // namespace

void HideChannelFromChildren(grpc::ChannelArguments& arguments) {
  auto* mutator = new grpc_socket_mutator{.vtable = &kHider};
  gpr_ref_init(&mutator->refcount, 1);
  arguments.SetSocketMutator(mutator);  // Takes that reference.
}

}  // namespace lightship::net

#else

#warning With this gRPC, the death of a trainer with forked children is noticed only by its \
silence. Compare socket_mutator.h with the layout in this file, and widen the range of releases.

void lightship::net::HideChannelFromChildren(grpc::ChannelArguments&) {}

#endif
