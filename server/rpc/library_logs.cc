#include "server/rpc/library_logs.h"

#include <google/protobuf/stubs/common.h>
#include <grpcpp/version_info.h>

#include <cstdlib>
#include <string>

#include "absl/strings/match.h"
#include "lib/base/log.h"

// Each library once had a log of its own, and now writes to Abseil's.
#define GRPC_USES_ABSEIL_LOG (GRPC_CPP_VERSION_MAJOR > 1 || GRPC_CPP_VERSION_MINOR >= 65)
#define PROTOBUF_USES_ABSEIL_LOG (GOOGLE_PROTOBUF_VERSION >= 4022000)

#if !GRPC_USES_ABSEIL_LOG
#include <grpc/support/log.h>
#endif
#if !PROTOBUF_USES_ABSEIL_LOG
#include <google/protobuf/stubs/logging.h>
#endif
#if GRPC_USES_ABSEIL_LOG || PROTOBUF_USES_ABSEIL_LOG
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#endif

namespace lightship::server {
namespace {

// Most errors that gRPC and protobuf log are a client's bad input, which we report ourselves, so
// they go to the debug level. A message just before an abort must still be seen.
void LogFromLibrary(bool fatal, absl::string_view library, absl::string_view message) {
  base::Log(fatal ? base::LogLevel::kError : base::LogLevel::kDebug, library, ": ", message);
}

#if GRPC_USES_ABSEIL_LOG || PROTOBUF_USES_ABSEIL_LOG
class AbseilSink : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    // Abseil prints a fatal message itself.
    if (entry.log_severity() == absl::LogSeverity::kFatal) return;
    LogFromLibrary(false, entry.source_basename(), entry.text_message());
  }
};
#endif

}  // namespace

void RedirectLibraryLogs() {
  if (std::getenv("GRPC_VERBOSITY") != nullptr) return;
#if GRPC_USES_ABSEIL_LOG || PROTOBUF_USES_ABSEIL_LOG
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new AbseilSink);  // Never freed, since gRPC's threads may log during the exit.
#endif
#if !GRPC_USES_ABSEIL_LOG
  gpr_set_log_function([](gpr_log_func_args* entry) {
    LogFromLibrary(absl::StrContains(entry->message, "assertion failed"), "gRPC", entry->message);
  });
#endif
#if !PROTOBUF_USES_ABSEIL_LOG
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel level, const char*, int, const std::string& message) {
        LogFromLibrary(level == google::protobuf::LOGLEVEL_FATAL, "protobuf", message);
      });
#endif
}

}  // namespace lightship::server
