#pragma once

#include <functional>
#include <thread>

namespace lightship::collective {

// Starts a thread that tools show as `name` (at most 15 bytes). If the system refuses for a whole
// second, this stops the process: a Work that no thread runs would hang its waiter, and the job
// recovers from a death faster than from a hang.
std::thread StartThread(const char* name, const std::function<void()>& body);

}  // namespace lightship::collective
