#include "server/store/https_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "server/store/files.h"

namespace lightship::server {
namespace {

constexpr size_t kMaxResponseBytes = size_t{16} << 20;
// An API server asks for at most 32 s. A mistaken proxy must not shut the store for hours.
constexpr curl_off_t kLongestRetryAfterSeconds = 60;

using Headers = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

size_t Append(char* bytes, size_t /*size*/, size_t count, void* body) {
  auto& text = *static_cast<std::string*>(body);
  if (text.size() + count > kMaxResponseBytes) return 0;
  text.append(bytes, count);
  return count;
}

int CountSend(void* sends, char* /*peer*/, char* /*local*/, int /*peer_port*/, int /*local_port*/) {
  ++*static_cast<int*>(sends);
  return CURL_PREREQFUNC_OK;
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string file, ReadCredential(path));
  std::string token = base::Trimmed(file);
  if (token.empty() || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::PermissionDeniedError(absl::StrCat(path, " must hold a token and nothing else"));
  }
  return token;
}

Headers MakeHeaders(const HttpsClient::Request& request, const std::string& token) {
  curl_slist* list = nullptr;
  for (const std::string& line :
       {"Authorization: Bearer " + token, absl::StrCat("Accept: ", request.accept),
        std::string("Content-Type: application/json"), std::string("Expect:")}) {
    list = curl_slist_append(list, line.c_str());
  }
  return {list, curl_slist_free_all};
}

void Configure(CURL* curl, const HttpsClient::Settings& settings) {
  const long timeout_ms = settings.timeout / std::chrono::milliseconds(1);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, timeout_ms);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_CAINFO, settings.ca_file.c_str());
  curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "lightship");
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Append);
  curl_easy_setopt(curl, CURLOPT_PREREQFUNCTION, CountSend);
}

}  // namespace

HttpsClient::HttpsClient(Settings settings) : settings_(std::move(settings)) {
  static std::once_flag initialised;
  std::call_once(initialised, curl_global_init, CURL_GLOBAL_DEFAULT);
}

absl::Status HttpsClient::AwaitRetryTime(const Request& request) {
  const Time give_up = Clock::now() + settings_.timeout / 2;
  const base::MutexLock lock(mutex_);
  while (true) {
    const Time until = request.urgent ? urgent_retry_at_ : retry_at_;
    if (Clock::now() >= until) return absl::OkStatus();
    if (until > give_up) {
      return absl::UnavailableError(absl::StrCat(
          settings_.origin, " is overloaded, and has asked for a pause (Retry-After)"));
    }
    const base::MutexUnlock unlock(mutex_);
    std::this_thread::sleep_until(until);
  }
}

HttpsClient::Handle HttpsClient::TakeHandle() {
  const base::MutexLock lock(mutex_);
  if (idle_.empty()) return {curl_easy_init(), curl_easy_cleanup};
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  return handle;
}

absl::StatusOr<HttpsClient::Response> HttpsClient::Send(const Request& request) {
  RETURN_IF_ERROR(AwaitRetryTime(request));
  ASSIGN_OR_RETURN(const std::string token, ReadToken(settings_.token_file));
  const Headers headers = MakeHeaders(request, token);
  Response response;
  int sends = 0;
  std::array<char, CURL_ERROR_SIZE> error = {};
  Handle handle = TakeHandle();
  CURL* const curl = handle.get();
  if (curl == nullptr) return absl::InternalError("libcurl did not start");

  Configure(curl, settings_);
  curl_easy_setopt(curl, CURLOPT_URL, (settings_.origin + request.path).c_str());
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  if (!request.json.empty()) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.json.c_str());
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &response.body);
  curl_easy_setopt(curl, CURLOPT_PREREQDATA, &sends);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error.data());
  const CURLcode result = curl_easy_perform(curl);
  long code = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
  curl_off_t pause_seconds = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &pause_seconds);
  curl_easy_reset(curl);  // Keeps the connection.

  const base::MutexLock lock(mutex_);
  if (result != CURLE_OK) {
    // Drop the idle connections too. They go to the same server, and each would cost a timeout
    // before it failed.
    idle_.clear();
    return absl::UnavailableError(
        absl::StrCat("no answer from ", settings_.origin, ": ",
                     error[0] != '\0' ? error.data() : curl_easy_strerror(result)));
  }
  idle_.push_back(std::move(handle));
  if (pause_seconds > 0) {
    const Time until =
        Clock::now() + std::chrono::seconds(std::min(pause_seconds, kLongestRetryAfterSeconds));
    retry_at_ = std::max(retry_at_, until);
    if (request.urgent) urgent_retry_at_ = std::max(urgent_retry_at_, until);
  }
  response.code = static_cast<int>(code);
  response.resent = sends > 1;
  return response;
}

}  // namespace lightship::server
