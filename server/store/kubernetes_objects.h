#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/store.h"

// Records as the JSON of Kubernetes objects: a Lease for the leader's, a ConfigMap for any other.
// A version is the object's uid, which is random, and its resourceVersion, which alone would come
// back after a wipe.
namespace lightship::server::kubernetes {

struct Kind {
  const char* name;
  const char* api_version;
  const char* api_root;
  const char* resource;
  size_t max_value_bytes;
};

// Annotations may total 256 KiB, and a ConfigMap's data 1 MiB.
inline constexpr Kind kLease = {"Lease", "coordination.k8s.io/v1", "/apis/", "leases", 128 << 10};
inline constexpr Kind kConfigMap = {"ConfigMap", "v1", "/api/", "configmaps", 1 << 20};

// Every object has this label, with the store's prefix as its value.
inline constexpr const char* kStoreLabel = "lightship-store";

struct Object {
  const Kind* kind;
  std::string prefix;
  std::string key;

  std::string name() const { return prefix + "." + key; }
};

Object ObjectFor(const std::string& prefix, const std::string& key);

// These build the bodies of requests, or give nothing if `version` cannot be that of any object.
// For WriteBody, an empty `version` creates the object.
std::optional<std::string> WriteBody(const Object& object, const std::string& version,
                                     const std::string& value);
std::optional<std::string> DeleteBody(const std::string& version);

// The functions below parse the bodies of responses. They fail with Unavailable if a body is not
// from the Kubernetes API.
absl::StatusOr<std::string> ParseVersion(const std::string& body);

// DataLoss, naming `where`, if the object holds no value.
absl::StatusOr<Versioned> ParseRecord(const Object& object, const std::string& body,
                                      const std::string& where);

struct Page {
  std::vector<std::string> names;
  std::string next;  // The token that asks for the next page, or empty.
};
absl::StatusOr<Page> ParsePage(const std::string& body);

// The API's explanation of a failed request. Every field is empty if the body is not a Status
// object.
struct ApiError {
  std::string reason;
  std::string message;
  std::string name;  // The name of the object at fault.
};
ApiError ParseApiError(const std::string& body);

}  // namespace lightship::server::kubernetes
