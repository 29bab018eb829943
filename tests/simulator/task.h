#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace lightship::sim {

// A coroutine that runs once it is started or awaited. It lets a simulated trainer be written as
// the loop that it is.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    struct ResumeCaller : std::suspend_always {
      std::coroutine_handle<> await_suspend(Handle done) noexcept { return done.promise().caller; }
    };

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    ResumeCaller final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~Task() {
    if (handle_) handle_.destroy();
  }

  void Start() { handle_.resume(); }

  bool await_ready() { return false; }
  Handle await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    return handle_;
  }
  void await_resume() {}

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

// Awaiting this suspends a coroutine until the next Notify.
class Signal {
 public:
  void Notify() {
    if (waiter_) std::exchange(waiter_, {}).resume();
  }

  auto operator co_await() {
    struct Awaiter : std::suspend_always {
      void await_suspend(std::coroutine_handle<> waiter) { signal->waiter_ = waiter; }
      Signal* signal;
    };
    return Awaiter{{}, this};
  }

 private:
  std::coroutine_handle<> waiter_;
};

}  // namespace lightship::sim
