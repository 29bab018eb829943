// lightship._native. client/python/lightship/_native.pyi describes what it offers.

#include <nanobind/stl/string.h>

#include "client/python/native/interpreter.h"
#include "client/python/native/worker.h"
#include "lib/base/text.h"
#include "lib/collective/cuda/api.h"
#include "lib/collective/cuda/room.h"

namespace lightship::python {
namespace {

bool EmptyTorchCache() {
  const auto empty = [] { nb::module_::import_("lightship._gpu").attr("empty_cache")(); };
  return CanTakeGil() && WithGil(empty).ok();
}

}  // namespace
}  // namespace lightship::python

NB_MODULE(_native, module) {
  using namespace lightship::python;
  // A daemon thread or a forked child rightly leaves objects behind at exit.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = LIGHTSHIP_VERSION;
  module.def("parse_duration", [](const std::string& text) {
    return lightship::InSeconds(Checked(lightship::base::ParseDuration(text)));
  });
  module.def("heed_sigterm_only_from", &HeedSigtermOnlyFrom);
  module.def("suggest_nccl", &lightship::collective::cuda::SuggestNccl);
  lightship::collective::cuda::SetEmptyCache(EmptyTorchCache);
  BindBuffer(module);
  BindMailbox(module);
  BindWork(module);
  BindSession(module);
  BindGradients(module);
}
