#include "client/python/native/options.h"

#include <nanobind/stl/string.h>

#include "client/python/native/enums.h"
#include "lib/base/invariant.h"

namespace lightship::python {
namespace {

template <typename T>
void Convert(nb::handle value, std::optional<T>& option) {
  option = nb::cast<T>(value);
}

void Convert(nb::handle value, std::optional<absl::Duration>& option) {
  option = absl::Seconds(nb::cast<double>(value));
}

void Convert(nb::handle value, std::optional<HealMode>& option) {
  option = ParseEnum<HealMode>(nb::cast<std::string>(value), {{"blocking", HealMode::kBlocking},
                                                              {"overlapped", HealMode::kOverlapped},
                                                              {"rolling", HealMode::kRolling}});
}

void Convert(nb::handle value, std::optional<Spares>& option) {
  option = ParseEnum<Spares>(nb::cast<std::string>(value),
                             {{"cold", Spares::kCold}, {"hot", Spares::kHot}});
}

void Convert(nb::handle value, std::optional<Balance>& option) {
  option = ParseEnum<Balance>(nb::cast<std::string>(value),
                              {{"even", Balance::kEven}, {"speed", Balance::kSpeed}});
}

void Convert(nb::handle value, std::optional<Backend>& option) {
  option = ParseEnum<Backend>(
      nb::cast<std::string>(value),
      {{"auto", Backend::kAuto}, {"gloo", Backend::kGloo}, {"nccl", Backend::kNccl}});
}

}  // namespace

Options OptionsFrom(const nb::dict& given) {
  Options o;
  size_t taken = 0;
  const auto take = [&](const char* name, auto& option) {
    if (!given.contains(name)) return;
    Convert(given[name], option);
    ++taken;
  };
  take("address", o.address);
  take("job", o.job);
  take("run_id", o.run_id);
  take("replica", o.replica);
  take("node", o.node);
  take("rank", o.rank);
  take("ranks_per_replica", o.ranks_per_replica);
  take("min_replicas", o.min_replicas);
  take("max_replicas", o.max_replicas);
  take("batches_per_replica", o.batches_per_replica);
  take("global_batches", o.global_batches);
  take("balance", o.balance);
  take("heal", o.heal);
  take("spares", o.spares);
  take("encrypt", o.encrypt);
  take("backend", o.backend);
  take("abort_timeout", o.abort_timeout);
  take("advertise", o.advertise);
  take("data_port", o.data_port);
  take("heartbeat_timeout", o.heartbeat_timeout);
  take("straggler_timeout", o.straggler_timeout);
  take("restart_grace", o.restart_grace);
  take("lighthouse_timeout", o.lighthouse_timeout);
  take("retry_timeout", o.retry_timeout);
  take("max_retries", o.max_retries);
  take("audit_every", o.audit_every);
  take("token", o.token);
  take("token_file", o.token_file);
  take("tls_ca", o.tls_ca);
  take("tls_cert", o.tls_cert);
  take("tls_key", o.tls_key);
  take("drain_on_sigterm", o.drain_on_sigterm);
  INVARIANT(taken == given.size());
  return o;
}

}  // namespace lightship::python
