#include "server/launcher/meeting_link.h"

#include <algorithm>
#include <utility>

#include "lib/base/resources.h"

namespace lightship::launcher {
namespace {

constexpr Duration kShortestGap = std::chrono::milliseconds(250);
constexpr Duration kLongestGap = std::chrono::minutes(5);

}  // namespace

MeetingLink::MeetingLink(MeetCall call)
    : call_(std::move(call)), thread_([this] { base::RunThread("meetings", [this] { Run(); }); }) {}

void MeetingLink::Close() {
  if (!thread_.joinable()) return;
  {
    const base::MutexLock lock(mutex_);
    closing_ = news_ = true;
  }
  changed_.NotifyOne();
  thread_.join();
}

void MeetingLink::Ask(int replica, std::optional<v1::MeetRequest> request) {
  const base::MutexLock lock(mutex_);
  if (!request) {
    questions_.erase(replica);
    return;
  }
  const auto [entry, first] = questions_.try_emplace(replica);
  Question& question = entry->second;
  if (first || question.request.ticket() != request->ticket() ||
      question.request.state() != request->state()) {
    question.due = Time::min();
    news_ = true;
    changed_.NotifyOne();
  }
  question.request = *std::move(request);
}

std::vector<MeetingLink::Answer> MeetingLink::TakeAnswers() {
  const base::MutexLock lock(mutex_);
  std::vector<Answer> answers;
  for (auto& [replica, answer] : std::exchange(answers_, {})) answers.push_back(std::move(answer));
  return answers;
}

void MeetingLink::Run() {
  const base::MutexLock lock(mutex_);
  for (bool reachable = true;;) {
    const auto next = std::ranges::min_element(questions_, {},
                                               [](const auto& entry) { return entry.second.due; });
    const Time due = next == questions_.end() ? Clock::now() + kLongestGap : next->second.due;
    if (closing_ && (due != Time::min() || !reachable)) return;
    if (due > Clock::now()) {
      news_ = false;
      changed_.WaitUntil(mutex_, due,
                         [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return news_; });
      continue;
    }
    Answer answer = {next->first, next->second.request, v1::MeetResponse()};
    next->second.due = Clock::now();
    const bool last_words = closing_;
    {
      const base::MutexUnlock unlock(mutex_);
      answer.response = call_(answer.asked);
    }
    reachable = answer.response.ok() || !last_words;
    const Duration gap =
        std::chrono::milliseconds(answer.response.ok() ? answer.response->ask_again_ms() : 0);
    if (const auto asked = questions_.find(answer.replica);
        asked != questions_.end() && asked->second.due != Time::min()) {
      asked->second.due = Clock::now() + std::clamp(gap, kShortestGap, kLongestGap);
    }
    answers_[answer.replica] = answer;
  }
}

}  // namespace lightship::launcher
