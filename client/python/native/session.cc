#include "client/python/native/session.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/python/native/buffer.h"
#include "client/python/native/enums.h"
#include "client/python/native/options.h"
#include "client/python/native/work.h"
#include "client/src/step_loop.h"
#include "lib/base/status_macros.h"
#include "lib/collective/collective.h"
#include "lib/collective/memory.h"
#include "lib/net/fork.h"
#include "lib/protocol/common/formats.h"

namespace lightship::python {
namespace {

using client::StateRegistry;
using client::StepLoop;
using collective::Kind;
using collective::LaunchBy;

protocol::Group GroupNamed(const std::string& name) {
  return ParseEnum<protocol::Group>(
      name, {{"lane", protocol::Group::kLane}, {"replica", protocol::Group::kReplica}});
}

Kind KindNamed(const std::string& name) {
  return ParseEnum<Kind>(name, {{"allreduce", Kind::kAllreduce},
                                {"allgather", Kind::kAllgather},
                                {"reduce_scatter", Kind::kReduceScatter},
                                {"broadcast", Kind::kBroadcast},
                                {"barrier", Kind::kBarrier}});
}

Tensor TensorOf(nb::handle buffer) {
  return buffer.is_none() ? Tensor() : nb::cast<const Buffer&>(buffer).tensor();
}

nb::bytes BytesOf(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

StateRegistry::Describe Saver(const std::shared_ptr<nb::object>& save) {
  return [save](StateRegistry::Use use, client::StateTraits& traits) -> absl::StatusOr<State> {
    State state;
    RETURN_IF_ERROR(WithGil([&] {
      const bool for_audit = use == StateRegistry::Use::kAudit;
      const bool in_place = !for_audit && use != StateRegistry::Use::kStream;
      const nb::object saved = (*save)(for_audit, in_place);
      const auto tree = nb::cast<nb::bytes>(saved[0]);
      state.metadata.assign(tree.c_str(), tree.size());
      for (const nb::handle entry : saved[1]) {
        state.tensors.push_back({nb::cast<std::string>(entry[0]), TensorOf(entry[1])});
        traits.tensors.push_back({.frozen = nb::cast<bool>(entry[2]),
                                  .read_only = nb::cast<bool>(entry[3]),
                                  .parameter = nb::cast<std::string>(entry[4])});
      }
      traits.loads_in_place = nb::cast<bool>(saved[2]);
      traits.loads_only_itself = nb::cast<bool>(saved[3]);
      traits.loads_from_gpu = true;
      state.owner = Share(saved);
    }));
    return state;
  };
}

LoadState Loader(const std::shared_ptr<nb::object>& load) {
  return [load](const State& state) {
    return WithGil([&] {
      nb::list buffers;
      for (const State::Entry& entry : state.tensors) {
        buffers.append(Buffer(entry.tensor, state.owner));
      }
      (*load)(BytesOf(state.metadata), buffers);
    });
  };
}

std::optional<const char*> NameOf(std::optional<Outcome> outcome) {
  if (!outcome) return std::nullopt;
  if (outcome == Outcome::kFinished) return "finished";
  return outcome == Outcome::kDrained ? "drained" : "finished_elsewhere";
}

// Exposes a method of the Manager that does not block as a method of the Session.
template <auto kMethod>
auto Forward(Session& self) {
  return (self.manager().*kMethod)();
}

}  // namespace

Session::Session(const nb::dict& options) {
  const Options converted = OptionsFrom(options);
  absl::StatusOr<std::unique_ptr<Manager>> manager;
  WithoutGil([&] { manager = Manager::Connect(converted); }, /*give_up=*/[] {});
  manager_ = Checked(std::move(manager));
}

// The Manager goes first, so that the collectives end before their memory is released.
Session::~Session() { manager_.reset(); }

Manager& Session::manager() {
  Check(net::RefuseForkedChild());
  return *manager_;
}

ProcessGroup& Session::group(const std::string& name) {
  return StepLoop::Of(manager()).group(GroupNamed(name));
}

uint64_t Session::attempt() {
  const auto attempt = StepLoop::Of(manager()).attempt();
  return attempt.ok() ? (*attempt)->serial : 0;
}

absl::StatusOr<bool> Session::Block(const std::function<absl::StatusOr<bool>()>& call) {
  Check(net::RefuseForkedChild());
  absl::StatusOr<bool> result;
  WithoutGil([&] { result = call(); }, [this] { Interrupt(); });
  ForgetDoneWork();
  return result;
}

void Session::Interrupt() {
  StepLoop::Of(*manager_).Fail(absl::CancelledError(
      "this rank left the job when it was interrupted; make a new Manager to join again"));
}

void Session::Close(bool may_finish) {
  Manager& open = manager();
  WithoutGil([&] {
    if (!may_finish) StepLoop::Of(open).Fail(absl::CancelledError("the Manager has been closed"));
    open.Close();
  });
  ForgetDoneWork();
}

// A mistake here raises, so it need not end the rank as one in Manager::RegisterState does.
void Session::RegisterState(std::string name, nb::object save, nb::object load,
                            StateOptions options) {
  if (attempt() != 0) {
    Raise("FAILED_PRECONDITION", "RegisterState was called inside a step; call it between steps");
  }
  const std::shared_ptr<nb::object> saver = Share(std::move(save));
  const LoadState loader = Loader(Share(std::move(load)));
  absl::Status status = absl::FailedPreconditionError(
      "RegisterState was called during a heal, or after this rank had left the job");
  StepLoop::Of(manager()).Register([&](StateRegistry& registry) {
    status = registry.AddDescribed(std::move(name), Saver(saver), loader, options);
    return absl::OkStatus();
  });
  Check(status);
}

nb::object Session::Submit(const std::string& group, const std::string& kind, nb::handle output,
                           nb::handle input, const std::string& op, std::optional<double> weight,
                           int root, bool launches, bool quantized) {
  StepLoop& loop = StepLoop::Of(manager());
  collective::Collective collective = {
      .kind = KindNamed(kind),
      .input = TensorOf(input),
      .output = TensorOf(output),
      .op = OpNamed(op),
      .root = root,
      .weight = weight,
      .bits = quantized ? 8 : 0,
      .launch = launches && !weight ? LaunchBy::kCaller : LaunchBy::kBackend};
  ForgetDoneWork();
  nb::object pending = nb::cast(PendingWork{Work(), nb::make_tuple(output, input)});
  const protocol::Group chosen = GroupNamed(group);
  absl::StatusOr<Work> work;
  const auto submit = [&] { work = loop.Submit(chosen, collective); };
  // A call to CUDA can block.
  collective::OnGpu(collective.input) ? WithoutGil(submit) : submit();
  auto& started = nb::cast<PendingWork&>(pending);
  started.work = Checked(std::move(work));
  if (collective.by_nccl && launches) started.launched = collective.gpu_call;
  pending_.push_back(pending);
  return pending;
}

void Session::ForgetDoneWork() {
  // Releasing an array can run any Python code, which may come back here. So each entry leaves the
  // queue before its arrays are released.
  while (!pending_.empty() && nb::cast<PendingWork&>(pending_.front()).work.done()) {
    const nb::object pending = std::move(pending_.front());
    pending_.pop_front();
    nb::cast<PendingWork&>(pending).Done();
  }
}

void BindSession(nb::module_& module) {
  nb::class_<Session>(module, "Session")
      .def(nb::init<const nb::dict&>())
      .def("close", &Session::Close)
      .def("interrupt", &Session::Interrupt)
      .def("saving", [](Session& self) { return StepLoop::Of(self.manager()).saving(); })
      .def("register_state",
           [](Session& self, std::string name, nb::object save, nb::object load, bool replicated,
              bool frozen) {
             self.RegisterState(std::move(name), std::move(save), std::move(load),
                                {.replicated = replicated, .frozen = frozen});
           })
      .def("block_for_last_heal",
           [](Session& self) { StepLoop::Of(self.manager()).BlockForLastHeal(); })
      .def("save_progress", [](Session& self) { return BytesOf(self.manager().SaveProgress()); })
      .def("restore_progress",
           [](Session& self, const nb::bytes& bytes) {
             Check(self.manager().RestoreProgress({bytes.c_str(), bytes.size()}));
           })
      .def("restore_step",
           [](Session& self, uint64_t step) {
             v1::SavedProgress progress;
             progress.set_step(step);
             Check(self.manager().RestoreProgress(protocol::Encode(progress)));
           })
      .def("start_step",
           [](Session& self, int64_t until) {
             Manager& manager = self.manager();
             return Checked(self.Block([&] { return manager.StartStep(until); }));
           })
      .def("should_commit",
           [](Session& self) {
             Manager& manager = self.manager();
             return Checked(self.Block([&] { return manager.ShouldCommit(); }));
           })
      .def("report_error",
           [](Session& self, const std::string& reason) { self.manager().ReportError(reason); })
      .def("record", [](Session& self, const std::string& name, double value, const std::string& op,
                        double weight) { self.manager().Record(name, value, OpNamed(op), weight); })
      .def("extend_deadline",
           [](Session& self, double seconds) {
             self.manager().ExtendDeadline(absl::Seconds(seconds));
           })
      .def("finish", [](Session& self) { Check(self.manager().Finish()); })
      .def("audit",
           [](Session& self) {
             StepLoop& loop = StepLoop::Of(self.manager());
             v1::AuditAnswer answer;
             Checked(self.Block([&]() -> absl::StatusOr<bool> {
               ASSIGN_OR_RETURN(answer, loop.Audit());
               return true;
             }));
             return std::pair(answer.doubted(), answer.primary_doubted());
           })
      .def("agree",
           [](Session& self, uint64_t topic, std::string value) {
             StepLoop& loop = StepLoop::Of(self.manager());
             Checked(self.Block([&] {
               value = loop.Agree(topic, std::move(value));
               return true;
             }));
             return Text(value);
           })
      .def("request_audit", [](Session& self) { StepLoop::Of(self.manager()).RequestAudit(); })
      .def("set_data_order",
           [](Session& self, const std::string& text) {
             StepLoop::Of(self.manager()).SetDataOrder(text);
           })
      .def("member_drains",
           [](Session& self) {
             return StepLoop::Of(self.manager()).Inspect([](const protocol::Rank& rank) {
               return rank.member_drains();
             });
           })
      .def("unused_batches",
           [](Session& self) {
             const v1::Ledger ledger =
                 StepLoop::Of(self.manager()).Inspect([](const protocol::Rank& rank) {
                   return rank.Save().ledger();
                 });
             return std::pair(std::vector(ledger.returned().begin(), ledger.returned().end()),
                              ledger.next());
           })
      .def("request_drain", Forward<&Manager::RequestDrain>)
      .def("drain_requested", Forward<&Manager::drain_requested>)
      .def("batches", Forward<&Manager::batches>)
      .def("metrics", Forward<&Manager::metrics>)
      .def("step", Forward<&Manager::step>)
      .def("committed_step", Forward<&Manager::committed_step>)
      .def("stranded", [](Session& self) { return StepLoop::Of(self.manager()).stranded(); })
      .def("epoch", Forward<&Manager::epoch>)
      .def("num_participants", Forward<&Manager::num_participants>)
      .def("contributing", Forward<&Manager::contributing>)
      .def("is_primary", Forward<&Manager::is_primary>)
      .def("rank", Forward<&Manager::rank>)
      .def("ranks_per_replica", Forward<&Manager::ranks_per_replica>)
      .def("replica", Forward<&Manager::replica>)
      .def("last_error", [](Session& self) { return Text(self.manager().last_error()); })
      .def("outcome", [](Session& self) { return NameOf(self.manager().outcome()); })
      .def("peek_outcome",
           [](Session& self) { return NameOf(StepLoop::Of(self.manager()).PeekOutcome()); })
      .def("attempt", &Session::attempt)
      .def("shape",
           [](Session& self, const std::string& name) {
             return std::pair(self.group(name).rank(), self.group(name).size());
           })
      .def("submit", &Session::Submit, nb::arg("group"), nb::arg("kind"), nb::arg("output").none(),
           nb::arg("input").none(), nb::arg("op"), nb::arg("weight").none(), nb::arg("root"),
           nb::arg("launches"), nb::arg("quantized"));
}

}  // namespace lightship::python
