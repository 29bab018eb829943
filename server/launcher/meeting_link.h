#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/base/mutex.h"
#include "lightship/v1/agent.pb.h"

namespace lightship::launcher {

// Puts one request to the leading lighthouse, and blocks for a few seconds at most. It fills in the
// host that the request offers. Unavailable is worth trying again.
using MeetCall = std::function<absl::StatusOr<v1::MeetResponse>(v1::MeetRequest&)>;

// Repeats each replica's request on a thread of its own, as often as the lighthouse says, so that a
// silent lighthouse cannot keep the agent from its signals and its ranks.
class MeetingLink {
 public:
  struct Answer {
    int replica = 0;
    v1::MeetRequest asked;
    absl::StatusOr<v1::MeetResponse> response;
  };

  explicit MeetingLink(MeetCall call);
  ~MeetingLink() { Close(); }

  // Tries once to send what has changed, which is the agent's last word.
  void Close();

  // A request with another ticket or state than the last is sent at once.
  void Ask(int replica, std::optional<v1::MeetRequest> request);
  // The latest answer for each replica since the last call.
  std::vector<Answer> TakeAnswers();

 private:
  struct Question {
    v1::MeetRequest request;
    Time due = Time::min();  // Time::min() until it has been sent.
  };

  void Run();

  const MeetCall call_;
  base::Mutex mutex_;
  base::CondVar changed_;
  std::map<int, Question> questions_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Answer> answers_ ABSL_GUARDED_BY(mutex_);
  bool news_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace lightship::launcher
