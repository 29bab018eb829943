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

// The bodies of requests. Nothing if no object can have `version`. That of a write may be empty.
std::optional<std::string> WriteBody(const Object& object, const std::string& version,
                                     const std::string& value);
std::optional<std::string> DeleteBody(const std::string& version);

// The rest read the bodies of responses. Unavailable if they are not the API's.
absl::StatusOr<std::string> ParseVersion(const std::string& body);

// DataLoss, naming `where`, if the object holds no value.
absl::StatusOr<Versioned> ParseRecord(const Object& object, const std::string& body,
                                      const std::string& where);

struct Page {
  std::vector<std::string> names;
  std::string next;  // Asks for the following page, if there is one.
};
absl::StatusOr<Page> ParsePage(const std::string& body);

// All is empty if the body is no Status.
struct ApiError {
  std::string reason;
  std::string message;
  std::string name;  // Of the object at fault.
};
ApiError ParseApiError(const std::string& body);

}  // namespace lightship::server::kubernetes
