#include "server/monitor/short_names.h"

#include "absl/strings/ascii.h"

namespace lightship::monitor {
namespace {

std::string WithoutPrefix(const std::string& name) {
  return name.empty() ? "unknown" : absl::AsciiStrToLower(name.substr(name.find('_') + 1));
}

}  // namespace

std::string ShortName(v1::Event::Kind kind) { return WithoutPrefix(v1::Event::Kind_Name(kind)); }
std::string ShortName(v1::Cause::Kind kind) { return WithoutPrefix(v1::Cause::Kind_Name(kind)); }

std::string ShortName(v1::JobStatus::State state) {
  return WithoutPrefix(v1::JobStatus::State_Name(state));
}

std::string ShortName(v1::ReplicaStatus::Role role) {
  return WithoutPrefix(v1::ReplicaStatus::Role_Name(role));
}

}  // namespace lightship::monitor
