#include "client/src/config.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/base/variables.h"
#include "lib/net/advertise.h"
#include "lib/protocol/common/agent_report.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/validate.h"

namespace lightship::client {
namespace {

absl::Status NotA(const std::string& text, absl::string_view wanted) {
  return absl::InvalidArgumentError(absl::StrCat(base::Quoted(text), " is not ", wanted));
}

absl::Status Parse(const std::string& text, std::string& value) {
  value = text;
  return absl::OkStatus();
}

absl::Status Parse(const std::string& text, int& value) {
  return absl::SimpleAtoi(text, &value) ? absl::OkStatus() : NotA(text, "a whole number");
}

absl::Status Parse(const std::string& text, bool& value) {
  const std::string word = base::Keyword(text);
  value = word == "on";
  if (value || word == "off" || absl::SimpleAtob(word, &value)) return absl::OkStatus();
  return NotA(text, "true or false");
}

absl::Status Parse(const std::string& text, absl::Duration& value) {
  ASSIGN_OR_RETURN(const Duration parsed, base::ParseDuration(text));
  value = absl::FromChrono(parsed);
  return absl::OkStatus();
}

absl::Status Parse(const std::string& text, HealMode& value) {
  const std::string word = base::Keyword(text);
  value = word == "overlapped" ? HealMode::kOverlapped
          : word == "rolling"  ? HealMode::kRolling
                               : HealMode::kBlocking;
  if (value != HealMode::kBlocking || word == "blocking") return absl::OkStatus();
  return NotA(text, "a way to heal; use blocking, overlapped or rolling");
}

absl::Status Parse(const std::string& text, Spares& value) {
  const std::string word = base::Keyword(text);
  value = word == "hot" ? Spares::kHot : Spares::kCold;
  if (word == "hot" || word == "cold") return absl::OkStatus();
  return NotA(text, "a kind of spare; use cold or hot");
}

absl::Status Parse(const std::string& text, Balance& value) {
  const std::string word = base::Keyword(text);
  value = word == "speed" ? Balance::kSpeed : Balance::kEven;
  if (word == "speed" || word == "even") return absl::OkStatus();
  return NotA(text, "a way to divide batches; use even or speed");
}

absl::Status Parse(const std::string& text, Backend& value) {
  const std::string word = base::Keyword(text);
  value = word == "gloo" ? Backend::kGloo : word == "nccl" ? Backend::kNccl : Backend::kAuto;
  if (value != Backend::kAuto || word == "auto") return absl::OkStatus();
  return NotA(text, "a backend; use auto, gloo or nccl");
}

// Fills options that are unset from their variables, and keeps the first error.
class Environment {
 public:
  template <typename T>
  void Fill(std::optional<T>& option, const char* name) {
    FillFrom(option, "LIGHTSHIP_" + absl::AsciiStrToUpper(name));
  }

  template <typename T>
  void FillFrom(std::optional<T>& option, const std::string& variable) {
    const char* raw = std::getenv(variable.c_str());
    const std::string text = base::Trimmed(raw == nullptr ? "" : raw);
    if (option || text.empty()) return;
    status_.Update(base::Annotate(Parse(text, option.emplace()), variable));
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

absl::Status ReadEnvironment(Options& o) {
  Environment environment;
  environment.Fill(o.address, "address");
  environment.Fill(o.job, "job");
  environment.Fill(o.run_id, "run_id");
  environment.Fill(o.replica, "replica");
  environment.Fill(o.node, "node");
  environment.Fill(o.rank, "rank");
  environment.FillFrom(o.rank, "RANK");
  environment.Fill(o.ranks_per_replica, "ranks_per_replica");
  environment.FillFrom(o.ranks_per_replica, "WORLD_SIZE");
  environment.Fill(o.min_replicas, "min_replicas");
  environment.Fill(o.max_replicas, "max_replicas");
  // These two exclude each other, so if the program sets either, both variables are ignored.
  if (!o.batches_per_replica && !o.global_batches) {
    environment.Fill(o.batches_per_replica, "batches_per_replica");
    environment.Fill(o.global_batches, "global_batches");
  }
  environment.Fill(o.balance, "balance");
  environment.Fill(o.heal, "heal");
  environment.Fill(o.spares, "spares");
  environment.Fill(o.backend, "backend");
  environment.Fill(o.abort_timeout, "abort_timeout");
  environment.Fill(o.advertise, "advertise");
  environment.Fill(o.data_port, "data_port");
  if (!o.token && !o.token_file) {
    environment.Fill(o.token, "token");
    environment.Fill(o.token_file, "token_file");
  }
  environment.Fill(o.tls_ca, "tls_ca");
  environment.Fill(o.tls_cert, "tls_cert");
  environment.Fill(o.tls_key, "tls_key");
  environment.Fill(o.heartbeat_timeout, "heartbeat_timeout");
  environment.Fill(o.straggler_timeout, "straggler_timeout");
  environment.Fill(o.restart_grace, "restart_grace");
  environment.Fill(o.lighthouse_timeout, "lighthouse_timeout");
  environment.Fill(o.retry_timeout, "retry_timeout");
  environment.Fill(o.max_retries, "max_retries");
  environment.Fill(o.audit_every, "audit_every");
  environment.Fill(o.drain_on_sigterm, "drain_on_sigterm");
  environment.Fill(o.encrypt, "encrypt");
  return environment.status();
}

absl::StatusOr<uint32_t> Count(const char* name, std::optional<int> value, int least,
                               uint32_t unset) {
  if (!value) return unset;
  if (*value >= least) return *value;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", *value, "; it must be at least ", least));
}

// Rounds a timeout to milliseconds. One above the limit is cut to it, which is as good as for
// ever.
absl::StatusOr<uint64_t> Milliseconds(const char* name, absl::Duration value) {
  if (value < absl::ZeroDuration()) {
    return absl::InvalidArgumentError(absl::StrCat(name, " must not be negative"));
  }
  const absl::Duration bounded = std::min(value, absl::FromChrono(protocol::kMaxTimeout));
  return absl::ToInt64Milliseconds(bounded + absl::Microseconds(500));
}

absl::StatusOr<v1::Settings> MakeSettings(const Options& o) {
  v1::Settings settings;
  absl::Status status;
  const auto take = [&](const auto& result) {
    status.Update(result.status());
    return result.value_or(0);
  };
  const auto time = [&](const char* name, std::optional<absl::Duration> value, int seconds) {
    return take(Milliseconds(name, value.value_or(absl::Seconds(seconds))));
  };
  settings.set_ranks_per_replica(take(Count("ranks_per_replica", o.ranks_per_replica, 1, 1)));
  settings.set_min_replicas(take(Count("min_replicas", o.min_replicas, 1, 1)));
  settings.set_max_replicas(take(Count("max_replicas", o.max_replicas, 1, 0)));
  settings.set_batches_per_replica(
      take(Count("batches_per_replica", o.batches_per_replica, 1, o.global_batches ? 0 : 1)));
  settings.set_global_batches(take(Count("global_batches", o.global_batches, 1, 0)));
  settings.set_heartbeat_timeout_ms(time("heartbeat_timeout", o.heartbeat_timeout, 2));
  settings.set_straggler_timeout_ms(time("straggler_timeout", o.straggler_timeout, 60));
  settings.set_restart_grace_ms(time("restart_grace", o.restart_grace, 30));
  settings.set_balance_by_speed(o.balance == Balance::kSpeed);
  settings.set_encrypt(o.encrypt.value_or(false));
  // On the wire, 0 means a trainer that has no such option.
  settings.set_retry_timeout_ms(std::max<uint64_t>(time("retry_timeout", o.retry_timeout, 600), 1));
  settings.set_max_retries(take(Count("max_retries", o.max_retries, 1, 10)));
  settings.set_max_retries_unset(!o.max_retries);
  settings.set_audit_every(take(Count("audit_every", o.audit_every, 0, 100)));
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(protocol::Validate(settings));
  return settings;
}

std::string GeneratedName(uint64_t incarnation) {
  const std::string host = net::HostName();
  return absl::StrCat(base::Printable(host.substr(0, host.find('.')), 64), "-",
                      absl::Hex(incarnation >> 32, absl::kZeroPad8));
}

absl::StatusOr<v1::Hello> MakeIdentity(const Options& o) {
  v1::Hello hello;
  hello.set_protocol_version(protocol::kProtocolVersion);
  ASSIGN_OR_RETURN(*hello.mutable_settings(), MakeSettings(o));
  ASSIGN_OR_RETURN(const uint32_t rank, Count("rank", o.rank, 0, 0));
  hello.set_rank(rank);
  hello.mutable_endpoint()->set_incarnation(base::RandomId());
  if (!o.replica && hello.settings().ranks_per_replica() > 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a replica of ", hello.settings().ranks_per_replica(),
        " ranks needs a name: set `replica` or LIGHTSHIP_REPLICA, the same on all its ranks"));
  }
  hello.set_job(base::Trimmed(o.job.value_or("default")));
  hello.set_run_id(base::Trimmed(o.run_id.value_or("")));
  hello.set_replica(
      base::Trimmed(o.replica.value_or(GeneratedName(hello.endpoint().incarnation()))));
  hello.set_generated_name(!o.replica);
  ASSIGN_OR_RETURN(*hello.mutable_token(),
                   net::LoadToken(o.token.value_or(""), o.token_file.value_or("")));
  hello.set_node(o.node ? base::Trimmed(*o.node) : net::HostName());
  hello.set_node_chosen(o.node.has_value());
  if (o.node) RETURN_IF_ERROR(protocol::ValidateNode(hello.node()));
  if (hello.settings().balance_by_speed()) {
    hello.mutable_capabilities()->add_needs(protocol::kBalanceCapability);
  }
  if (hello.settings().encrypt()) {
    hello.mutable_capabilities()->add_needs(protocol::kEncryptCapability);
  }
  hello.mutable_capabilities()->add_offers(protocol::kChunksCapability);
  hello.set_overlapped_heal(o.heal == HealMode::kOverlapped);
  hello.set_rolling_heal(o.heal == HealMode::kRolling);
  hello.set_hot_spare(o.spares == Spares::kHot);
  if (hello.hot_spare()) hello.mutable_capabilities()->add_needs(protocol::kHotSparesCapability);
  hello.mutable_endpoint()->set_address("unknown");
  RETURN_IF_ERROR(protocol::Validate(hello));
  return hello;
}

absl::StatusOr<net::Address> DataAddress(const Options& o) {
  const int port = o.data_port.value_or(0);
  if (port < 0 || port > UINT16_MAX) {
    return absl::InvalidArgumentError(
        absl::StrCat("data_port is ", port, "; it must be from 0 (any) to 65535"));
  }
  if (!o.advertise) return net::Address{.port = static_cast<uint16_t>(port)};
  auto address = net::AdvertisedAddress(*o.advertise, port);
  if (!address.ok()) return base::Annotate(address.status(), "advertise");
  if (address->is_unix()) {
    return base::Annotate(NotA(*o.advertise, "a host at which peers can reach this machine"),
                          "advertise");
  }
  return address;
}

// Keeps tensors off NCCL's connections, and says so if the secret could be overheard.
absl::Status ApplyEncrypt(Config& config) {
  if (config.backend == Backend::kNccl) {
    return absl::InvalidArgumentError(
        "encrypt cannot cover NCCL's own connections, and backend is nccl; set backend to gloo or "
        "leave it unset, or turn encrypt off and encrypt the network itself");
  }
  if (std::exchange(config.backend, Backend::kGloo) == Backend::kAuto) {
    base::Log(base::LogLevel::kInfo,
              "encrypt is set, so any tensors on a GPU travel through the host and not by NCCL, in "
              "collectives and in heals");
  }
  const auto remote = std::ranges::find_if_not(config.lighthouses, &net::Address::is_local);
  if (!config.tls.any() && remote != config.lighthouses.end()) {
    base::Log(base::LogLevel::kWarning, "encrypt is set, but its secrets come from ",
              base::Printable(remote->ToString()),
              " with no TLS, so whoever can read that connection can pose as a rank; give the "
              "lighthouse a certificate and set tls_ca");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Config> Resolve(const Options& options) {
  base::WarnOfUnknownVariables();
  Options o = options;
  RETURN_IF_ERROR(ReadEnvironment(o));
  Config config;
  auto addresses = net::ParseAddresses(o.address.value_or("127.0.0.1"), protocol::kDefaultPort);
  if (!addresses.ok()) return base::Annotate(addresses.status(), "address");
  config.lighthouses = *std::move(addresses);
  ASSIGN_OR_RETURN(config.identity, MakeIdentity(o));
  ASSIGN_OR_RETURN(config.data, DataAddress(o));
  // The variable is another program's, so a value that makes no sense is no error.
  std::optional<int> local_ranks;
  Environment().FillFrom(local_ranks, "LOCAL_WORLD_SIZE");
  config.local_ranks = local_ranks.value_or(1);
  ASSIGN_OR_RETURN(
      const uint64_t timeout,
      Milliseconds("lighthouse_timeout", o.lighthouse_timeout.value_or(absl::Minutes(10))));
  config.lighthouse_timeout = std::chrono::milliseconds(timeout);
  if (config.lighthouse_timeout < protocol::kMinHeartbeatTimeout) {
    return absl::InvalidArgumentError(
        absl::StrCat("lighthouse_timeout must be at least ",
                     base::FormatDuration(protocol::kMinHeartbeatTimeout)));
  }
  config.backend = o.backend.value_or(Backend::kAuto);
  ASSIGN_OR_RETURN(const uint64_t abort_timeout,
                   Milliseconds("abort_timeout", o.abort_timeout.value_or(absl::Seconds(30))));
  if (abort_timeout < 100)
    return absl::InvalidArgumentError("abort_timeout must be at least 100 ms");
  config.abort_timeout = std::chrono::milliseconds(abort_timeout);
  config.tls = {o.tls_ca.value_or(""), o.tls_cert.value_or(""), o.tls_key.value_or("")};
  RETURN_IF_ERROR(net::LoadTls(config.tls).status());
  if (config.identity.settings().encrypt()) RETURN_IF_ERROR(ApplyEncrypt(config));
  config.drain_on_sigterm = o.drain_on_sigterm.value_or(true);
  if (const char* agent = std::getenv(protocol::AgentReport::kVariable)) config.agent = agent;
  return config;
}

}  // namespace lightship::client
