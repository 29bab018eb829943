#include "client/python/native/work.h"

#include <algorithm>

#include "absl/time/time.h"
#include "client/python/native/mailbox.h"
#include "lib/base/wait_hook.h"
#include "lib/net/fork.h"

namespace lightship::python {
namespace {

using base::WaitHook;

bool Wait(PendingWork& pending, double seconds) {
  if (pending.Done()) return true;
  const Time start = Clock::now();
  const auto wait = [&] {
    for (; !WaitHook::interrupted(); WaitHook::Poll()) {
      const absl::Duration left = absl::Seconds(seconds) - absl::FromChrono(Clock::now() - start);
      if (left <= absl::ZeroDuration()) return;
      if (pending.work.WaitFor(std::min(left, absl::FromChrono(WaitHook::kInterval)))) return;
    }
  };
  WithoutGil(wait, /*give_up=*/[] {});
  return pending.Done();
}

nb::object Failure(PendingWork& pending) {
  const absl::Status status = pending.Done() ? pending.work.Wait() : absl::OkStatus();
  if (status.ok()) return nb::none();
  return nb::make_tuple(Text(absl::StatusCodeToString(status.code())), Text(status.message()));
}

bool Precede(const PendingWork& pending, uintptr_t stream) {
  Check(net::RefuseForkedChild());
  const std::shared_ptr<collective::GpuCall> call = pending.launched;
  bool ordered = false;
  if (call != nullptr)
    WithoutGil([&] { ordered = call->Precede(reinterpret_cast<void*>(stream)); });
  return ordered;
}

void WakeWhenDone(const PendingWork& pending) {
  Check(net::RefuseForkedChild());
  static_cast<void>(pending.work.Then([](const absl::Status&) { WakeMailboxReader(); }));
}

}  // namespace

bool PendingWork::Done() {
  Check(net::RefuseForkedChild());
  if (!work.done()) return false;
  const nb::object released = std::move(operands);
  launched.reset();
  return true;
}

void BindWork(nb::module_& module) {
  nb::class_<PendingWork>(module, "Work")
      .def("done", &PendingWork::Done)
      .def("wait", Wait)
      .def("precede", Precede)
      .def("failure", Failure)
      .def("wake_when_done", WakeWhenDone);
}

}  // namespace lightship::python
