#include "lib/base/wait_hook.h"

#include <utility>

namespace lightship::base {
namespace {

thread_local WaitHook* innermost = nullptr;

}  // namespace

WaitHook::WaitHook(std::function<bool()> poll)
    : poll_(std::move(poll)),
      outer_(std::exchange(innermost, this)),
      due_(poll_ ? Clock::now() + kInterval : kNever) {}

WaitHook::~WaitHook() { innermost = outer_; }

bool WaitHook::interrupted() { return innermost != nullptr && innermost->interrupted_; }

Time WaitHook::due() { return innermost == nullptr ? kNever : innermost->due_; }

void WaitHook::Poll() {
  if (due() == kNever || Clock::now() < due()) return;
  WaitHook& hook = *innermost;
  hook.due_ = kNever;  // So that a wait inside `poll` does not call it again.
  hook.interrupted_ = !hook.poll_();
  if (!hook.interrupted_) hook.due_ = Clock::now() + kInterval;
}

}  // namespace lightship::base
