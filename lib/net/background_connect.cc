#include "lib/net/background_connect.h"

#include <utility>

#include "lib/base/log.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"

namespace lightship::net {

BackgroundConnect::BackgroundConnect(ConnectionKey key, const Peer& peer, int first, int end)
    : made_(end - first), running_(end - first) {
  threads_.reserve(made_.size());
  key.flow = first;
  for (Connection& connection : made_) {
    auto thread = base::StartThread("lightship-dial", [this, key, peer, &connection] {
      const absl::Status made = base::CatchAsStatus([&]() -> absl::Status {
        ASSIGN_OR_RETURN(connection, ConnectToPeer(key, peer, cancellation_));
        return absl::OkStatus();
      });
      if (!made.ok() && !cancellation_.cancelled()) {
        base::Log(base::LogLevel::kDebug,
                  "going on without a further connection: ", made.message());
      }
      --running_;
    });
    ++key.flow;
    if (thread.ok()) {
      threads_.push_back(*std::move(thread));
    } else {
      --running_;
    }
  }
}

BackgroundConnect::~BackgroundConnect() {
  cancellation_.Cancel(absl::CancelledError("the connections are no longer wanted"));
  for (std::thread& thread : threads_) thread.join();
}

std::optional<std::vector<Connection>> BackgroundConnect::Take() {
  if (running_ > 0) return std::nullopt;
  return std::move(made_);
}

}  // namespace lightship::net
