#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"

namespace lightship::server {

using protocol::Versioned;

inline constexpr size_t kMaxKeyBytes = 63;
inline constexpr size_t kMaxValueBytes = size_t{64} << 20;

// Where lighthouses keep their records. Every call blocks, and may be made from any thread.
//
// A key is 1 to 63 characters of a-z, 0-9 and inner '-'; any other is InvalidArgument, as is a
// value over kMaxValueBytes or a backend's lower limit. Values are opaque. A version never comes
// back once it has changed, not even after the store is wiped, and the empty version stands for a
// key that does not exist.
class Store {
 public:
  virtual ~Store() = default;

  // Gives the empty version if there is no such key. A damaged record is returned as it is, or as
  // DataLoss, and never as missing.
  virtual absl::StatusOr<Versioned> Read(const std::string& key) = 0;

  // The keys that start with `prefix`, in ascending order.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) = 0;

  // Stores `value` durably if the key is at `expected_version`, and gives the new version. Aborted
  // means that it is not, and nothing was written. After any other error the write may or may not
  // land, now or later.
  virtual absl::StatusOr<std::string> CompareAndSwap(const std::string& key,
                                                     const std::string& expected_version,
                                                     const std::string& value) = 0;

  // Removes the key, on the same terms as CompareAndSwap.
  virtual absl::Status Delete(const std::string& key, const std::string& expected_version) = 0;

  // Where a person would look for `key`, such as its file. For messages; does not block.
  virtual std::string Describe(const std::string& key) const = 0;

  // The longest value that a job's key can hold.
  virtual size_t max_record_bytes() const { return kMaxValueBytes; }

  // A lease that outlasts the delays which are normal for this kind of store.
  virtual Duration default_lease() const { return std::chrono::seconds(2); }
};

// Opens "memory:", which lasts as long as the object, or one that any number of processes can
// share: "file:DIR", "etcd:HOSTS" or "kubernetes:", as in docs/stores.md. The last two give up on a
// request after `timeout`. Fails with a message that names the cause and a remedy.
absl::StatusOr<std::shared_ptr<Store>> OpenStore(absl::string_view uri,
                                                 Duration timeout = std::chrono::seconds(3));

}  // namespace lightship::server
