#include "server/monitor/words.h"

#include <google/protobuf/util/json_util.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "lib/base/invariant.h"

namespace lightship::monitor {
namespace {

std::string WithoutPrefix(const std::string& name) {
  return name.empty() ? "unknown" : absl::AsciiStrToLower(name.substr(name.find('_') + 1));
}

}  // namespace

std::string Word(v1::Event::Kind kind) { return WithoutPrefix(v1::Event::Kind_Name(kind)); }
std::string Word(v1::Cause::Kind kind) { return WithoutPrefix(v1::Cause::Kind_Name(kind)); }

std::string Word(v1::JobStatus::State state) {
  return WithoutPrefix(v1::JobStatus::State_Name(state));
}

std::string Word(v1::ReplicaStatus::Role role) {
  return WithoutPrefix(v1::ReplicaStatus::Role_Name(role));
}

std::string JsonString(absl::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    if (absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&json, "\\u%04x", c);
      continue;
    }
    if (c == '"' || c == '\\') json += '\\';
    json += c;
  }
  return json + '"';
}

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  INVARIANT(google::protobuf::util::MessageToJsonString(message, &json, options).ok());
  return json;
}

}  // namespace lightship::monitor
