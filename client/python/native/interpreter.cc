#include "client/python/native/interpreter.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <exception>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "lib/base/invariant.h"
#include "lib/base/mutex.h"
#include "lib/base/wait_hook.h"
#include "lib/net/fork.h"

namespace lightship::python {
namespace {

// The state of one call to WithoutGil that is in progress.
struct GilRelease {
  const std::function<void()>& give_up;
  PyThreadState* thread = nullptr;
  std::exception_ptr interruption;
};

thread_local GilRelease* innermost_release = nullptr;

// References from Share that have been dropped, and wait for a thread with the GIL to release them.
struct DroppedReferences {
  base::Mutex mutex;
  std::vector<nb::object*> objects ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since that would be after the interpreter has gone.
DroppedReferences& Dropped() {
  static auto* const dropped = new DroppedReferences;
  return *dropped;
}

void ReleaseDropped() {
  if (net::InForkedChild()) return;
  std::vector<nb::object*> objects;
  {
    const base::MutexLock lock(Dropped().mutex);
    objects.swap(Dropped().objects);
  }
  for (const nb::object* object : objects) delete object;
}

void TakeGil(PyThreadState* thread) {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    // An exiting Python ends its daemon threads by unwinding them, which would abort the process.
    // So this thread sleeps until the process has gone.
    for (;;) pause();
  }
}

bool RunSignalHandlers() {
  GilRelease& current = *innermost_release;
  TakeGil(current.thread);
  if (!current.interruption && PyErr_CheckSignals() != 0) {
    current.interruption = std::make_exception_ptr(nb::python_error());
  }
  current.thread = PyEval_SaveThread();
  if (current.interruption) current.give_up();
  return !current.interruption;
}

}  // namespace

nb::str Text(absl::string_view bytes) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "replace"));
}

void Raise(const char* code, absl::string_view message) {
  const nb::object error =
      nb::module_::import_("lightship._errors").attr("from_status")(code, Text(message));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void Check(const absl::Status& status) {
  if (!status.ok()) Raise(absl::StatusCodeToString(status.code()).c_str(), status.message());
}

void WithoutGil(const std::function<void()>& body, const std::function<void()>& give_up) {
  GilRelease current{.give_up = give_up, .thread = PyEval_SaveThread()};
  {
    const absl::Cleanup back = [&current, outer = std::exchange(innermost_release, &current)] {
      innermost_release = outer;
      TakeGil(current.thread);
    };
    // Python runs signal handlers on the main thread alone.
    const base::WaitHook hook(give_up && syscall(SYS_gettid) == getpid() ? RunSignalHandlers
                                                                         : nullptr);
    body();
  }
  ReleaseDropped();
  if (current.interruption) std::rethrow_exception(current.interruption);
}

absl::Status WithGil(const std::function<void()>& callback) {
  INVARIANT(innermost_release != nullptr);
  GilRelease& current = *innermost_release;
  const base::WaitHook none(nullptr);
  absl::Status status;
  TakeGil(current.thread);
  {
    const absl::Cleanup leave = [&] { current.thread = PyEval_SaveThread(); };
    ReleaseDropped();
    try {
      callback();
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_Exception)) {
        return absl::DataLossError(nb::str(error.value()).c_str());
      }
      if (!current.interruption) current.interruption = std::current_exception();
      status = absl::CancelledError("interrupted");
    }
  }
  if (!status.ok() && current.give_up) current.give_up();
  return status;
}

bool CanTakeGil() { return innermost_release != nullptr; }

std::shared_ptr<nb::object> Share(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* dropped) {
            const base::MutexLock lock(Dropped().mutex);
            Dropped().objects.push_back(dropped);
          }};
}

}  // namespace lightship::python
