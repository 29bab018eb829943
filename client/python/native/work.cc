#include "client/python/native/work.h"

#include <algorithm>

#include "absl/time/time.h"
#include "client/python/native/mailbox.h"
#include "lib/base/wait_hook.h"
#include "lib/net/fork.h"

namespace lightship::python {
namespace {

using base::WaitHook;

bool Wait(Flight& flight, double seconds) {
  if (flight.Done()) return true;
  const Time start = Clock::now();
  const auto wait = [&] {
    for (; !WaitHook::interrupted(); WaitHook::Poll()) {
      const absl::Duration left = absl::Seconds(seconds) - absl::FromChrono(Clock::now() - start);
      if (left <= absl::ZeroDuration()) return;
      if (flight.work.WaitFor(std::min(left, absl::FromChrono(WaitHook::kInterval)))) return;
    }
  };
  WithoutGil(wait, /*give_up=*/[] {});
  return flight.Done();
}

nb::object Failure(Flight& flight) {
  const absl::Status status = flight.Done() ? flight.work.Wait() : absl::OkStatus();
  if (status.ok()) return nb::none();
  return nb::make_tuple(Text(absl::StatusCodeToString(status.code())), Text(status.message()));
}

void WakeWhenDone(const Flight& flight) {
  Check(net::RefuseForkedChild());
  static_cast<void>(flight.work.Then([](const absl::Status&) { RingMailbox(); }));
}

}  // namespace

bool Flight::Done() {
  Check(net::RefuseForkedChild());
  if (!work.done()) return false;
  const nb::object released = std::move(operands);
  return true;
}

void BindWork(nb::module_& module) {
  nb::class_<Flight>(module, "Work")
      .def("done", &Flight::Done)
      .def("wait", Wait)
      .def("failure", Failure)
      .def("wake_when_done", WakeWhenDone);
}

}  // namespace lightship::python
