// GradientSync and the norms.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "client/python/native/buffer.h"
#include "client/python/native/enums.h"
#include "client/python/native/session.h"
#include "client/src/gradients/clip.h"
#include "lightship/gradient_sync.h"

namespace lightship::python {
namespace {

// Python's view of a GradientSync. A thread that holds that object's mutex may take the GIL to run
// signal handlers, so every call here lets go of the GIL first.
class GradientSyncBinding {
 public:
  GradientSyncBinding(nb::pointer_and_handle<Session> session, const std::string& op,
                      double predivide, size_t bucket_bytes, const std::string& wire)
      : owner_(nb::borrow(session.h)),
        session_(*session.p),
        sync_(std::make_shared<GradientSync>(
            session_.manager(),
            GradientSyncOptions{OpNamed(op), predivide, bucket_bytes,
                                ParseEnum<WireFormat>(wire, {{"widen", WireFormat::kWiden},
                                                             {"native", WireFormat::kNative},
                                                             {"compress", WireFormat::kCompress},
                                                             {"int8", WireFormat::kInt8},
                                                             {"int4", WireFormat::kInt4}})})) {}

  ~GradientSyncBinding() { Close(); }

  void Close() {
    std::shared_ptr<GradientSync> sync = std::move(sync_);
    if (sync != nullptr) WithoutGil([&] { sync.reset(); });
  }

  // Replaces the list of gradients. Each has a name, a count, a type, and the index of its GPU if
  // it is on one.
  void Replace(const std::vector<std::tuple<std::string, size_t, std::string, std::optional<int>>>&
                   gradients) {
    std::vector<DataType> types;
    types.reserve(gradients.size());
    for (const auto& gradient : gradients) types.push_back(TypeNamed(std::get<2>(gradient)));
    Call([&](GradientSync& sync) {
      sync.Clear();
      for (size_t i = 0; i < gradients.size(); ++i) {
        const auto& [name, count, type_name, gpu] = gradients[i];
        sync.Add(name, count, types[i], {}, gpu ? Device{Device::Kind::kCuda, *gpu} : Device());
      }
      // An error comes again at the commit, unless memory has been freed by then.
      sync.Reserve().IgnoreError();
    });
  }

  std::vector<int64_t> Batches() {
    std::vector<int64_t> batches;
    Call([&](GradientSync& sync) { batches = sync.batches(); });
    return batches;
  }

  void Mark(const std::string& name, nb::pointer_and_handle<Buffer> memory, bool used) {
    const uint64_t attempt = session_.attempt();
    if (std::exchange(bound_in_, attempt) != attempt) bound_ = nb::list();
    bound_.append(memory.h);
    Call([&](GradientSync& sync) {
      sync.Rebind(name, memory.p->tensor());
      used ? sync.Ready(name) : sync.Unused(name);
    });
  }

  void AddWeight(double weight) {
    Call([&](GradientSync& sync) { sync.AddWeight(weight); });
  }

  bool Commit(std::optional<uintptr_t> stream) {
    const std::shared_ptr<GradientSync> sync = Open();
    const nb::list bound = std::exchange(bound_, nb::list());
    return Checked(session_.Block([&] {
      return stream ? sync->CommitOnStream(reinterpret_cast<void*>(*stream)) : sync->Commit();
    }));
  }

  bool Used(const std::string& name) {
    bool used = false;
    Call([&](GradientSync& sync) { used = sync.used(name); });
    return used;
  }

 private:
  std::shared_ptr<GradientSync> Open() {
    session_.manager();
    if (sync_ == nullptr) Raise("CANCELLED", "this GradientSync has been closed");
    return sync_;
  }

  void Call(const std::function<void(GradientSync&)>& call) {
    const std::shared_ptr<GradientSync> sync = Open();
    WithoutGil([&] { call(*sync); }, [this] { session_.Interrupt(); });
  }

  nb::object owner_;
  Session& session_;
  std::shared_ptr<GradientSync> sync_;
  nb::list bound_;  // The memory that Rebind was given in one attempt.
  uint64_t bound_in_ = 0;
};

std::vector<Tensor> TensorsOf(const nb::list& buffers) {
  std::vector<Tensor> tensors;
  for (const nb::handle buffer : buffers) {
    tensors.push_back(nb::cast<const Buffer&>(buffer).tensor());
  }
  return tensors;
}

double ClipNorm(const nb::list& counted, const nb::list& scaled, double max_norm, double p,
                const std::vector<std::pair<Session*, std::string>>& named_groups,
                std::optional<uintptr_t> stream) {
  const std::vector<Tensor> to_count = TensorsOf(counted);
  const std::vector<Tensor> to_scale = TensorsOf(scaled);
  std::vector<ProcessGroup*> groups;
  groups.reserve(named_groups.size());
  for (const auto& [session, name] : named_groups) groups.push_back(&session->group(name));
  std::optional<void*> follower;
  if (stream) follower = reinterpret_cast<void*>(*stream);
  absl::StatusOr<double> norm;
  WithoutGil([&] { norm = client::Clip(to_count, to_scale, max_norm, p, groups, follower); },
             [&] {
               for (const auto& group : named_groups) group.first->Interrupt();
             });
  if (absl::IsUnavailable(norm.status()) || absl::IsAborted(norm.status())) {
    Raise("PEER", norm.status().message());
  }
  return Checked(norm);
}

}  // namespace

void BindGradients(nb::module_& module) {
  nb::class_<GradientSyncBinding>(module, "GradientSync")
      .def(nb::init<nb::pointer_and_handle<Session>, const std::string&, double, size_t,
                    const std::string&>())
      .def("close", &GradientSyncBinding::Close)
      .def("replace", &GradientSyncBinding::Replace)
      .def("batches", &GradientSyncBinding::Batches)
      .def("mark", &GradientSyncBinding::Mark)
      .def("add_weight", &GradientSyncBinding::AddWeight)
      .def("commit", &GradientSyncBinding::Commit, nb::arg("stream").none() = nb::none())
      .def("used", &GradientSyncBinding::Used);
  module.def("clip_norm", ClipNorm, nb::arg("counted"), nb::arg("scaled"), nb::arg("max_norm"),
             nb::arg("p"), nb::arg("groups"), nb::arg("stream").none() = nb::none());
}

}  // namespace lightship::python
