#include "server/store/kubernetes_objects.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/formats.h"
#include "server/store/checks.h"

namespace lightship::server::kubernetes {
namespace {

using Json = nlohmann::json;
using Pointer = Json::json_pointer;

Json Parse(const std::string& body) {
  return Json::parse(body, /*cb=*/nullptr, /*allow_exceptions=*/false);
}

std::optional<std::string> TextAt(const Json& json, const char* path) {
  const Pointer pointer(path);
  if (!json.contains(pointer) || !json[pointer].is_string()) return std::nullopt;
  return json[pointer].get<std::string>();
}

absl::Status NotTheApi() {
  return absl::UnavailableError("the server's answer is not one of the Kubernetes API");
}

const char* ValuePath(const Object& object) {
  return object.kind == &kLease ? "/metadata/annotations/lightship-record" : "/binaryData/record";
}

std::optional<Json> Preconditions(const std::string& version) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(version, absl::MaxSplits(':', 1));
  // To the API, a blank or a zero means "whatever is there".
  if (parts.first.empty() || parts.second.empty() || parts.second == "0" ||
      !std::ranges::all_of(version, absl::ascii_isgraph)) {
    return std::nullopt;
  }
  return Json{{"uid", parts.first}, {"resourceVersion", parts.second}};
}

absl::StatusOr<std::string> VersionOf(const Json& json) {
  const auto uid = TextAt(json, "/metadata/uid");
  const auto resource_version = TextAt(json, "/metadata/resourceVersion");
  if (!uid || !resource_version) return NotTheApi();
  return absl::StrCat(*uid, ":", *resource_version);
}

// The Lease's spec is only for people and alerts. Lighthouses read the record in its annotation.
Json LeaseSpec(const std::string& value) {
  const auto leader = protocol::DecodeLeaderRecord(value);
  Json spec = Json::object();
  if (!leader.ok()) return spec;
  spec["renewTime"] = absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::Now(), absl::UTCTimeZone());
  spec["leaseTransitions"] = std::max<uint64_t>(leader->term(), 1) - 1;
  if (leader->lease_ms() == 0) return spec;  // The leader has resigned.
  const std::string machine = leader->seat().substr(0, leader->seat().find(' '));
  spec["holderIdentity"] = base::Printable(absl::StrCat(machine, "_", leader->address()));
  spec["leaseDurationSeconds"] = (leader->lease_ms() + 999) / 1000;
  return spec;
}

}  // namespace

Object ObjectFor(const std::string& prefix, const std::string& key) {
  return {key == protocol::kLeaderKey ? &kLease : &kConfigMap, prefix, key};
}

std::optional<std::string> WriteBody(const Object& object, const std::string& version,
                                     const std::string& value) {
  std::optional<Json> metadata =
      version.empty() ? std::make_optional(Json::object()) : Preconditions(version);
  if (!metadata) return std::nullopt;
  (*metadata)["name"] = object.name();
  (*metadata)["labels"][kStoreLabel] = object.prefix;
  // An update that changed nothing would leave the resourceVersion as it was.
  (*metadata)["annotations"]["lightship-write"] = NewVersion();
  Json json = {{"apiVersion", object.kind->api_version},
               {"kind", object.kind->name},
               {"metadata", *std::move(metadata)}};
  json[Pointer(ValuePath(object))] = absl::Base64Escape(value);
  if (object.kind == &kLease) json["spec"] = LeaseSpec(value);
  return json.dump();
}

std::optional<std::string> DeleteBody(const std::string& version) {
  const std::optional<Json> preconditions = Preconditions(version);
  if (!preconditions) return std::nullopt;
  return Json{{"preconditions", *preconditions}}.dump();
}

absl::StatusOr<std::string> ParseVersion(const std::string& body) { return VersionOf(Parse(body)); }

absl::StatusOr<Versioned> ParseRecord(const Object& object, const std::string& body,
                                      const std::string& where) {
  const Json json = Parse(body);
  Versioned record;
  ASSIGN_OR_RETURN(record.version, VersionOf(json));
  const std::optional<std::string> encoded = TextAt(json, ValuePath(object));
  if (!encoded || !absl::Base64Unescape(*encoded, &record.value)) {
    return Damaged(where, "it holds no record");
  }
  return record;
}

absl::StatusOr<Page> ParsePage(const std::string& body) {
  const Json json = Parse(body);
  if (!json.contains("items")) return NotTheApi();
  Page page = {.next = TextAt(json, "/metadata/continue").value_or("")};
  for (const Json& item : json["items"]) {
    page.names.push_back(TextAt(item, "/metadata/name").value_or(""));
  }
  return page;
}

ApiError ParseApiError(const std::string& body) {
  const Json json = Parse(body);
  return {.reason = TextAt(json, "/reason").value_or(""),
          .message = TextAt(json, "/message").value_or(""),
          .name = TextAt(json, "/details/name").value_or("")};
}

}  // namespace lightship::server::kubernetes
