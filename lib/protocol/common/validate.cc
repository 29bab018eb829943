#include "lib/protocol/common/validate.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/merged_report.h"

namespace lightship::protocol {
namespace {

using std::chrono::milliseconds;

absl::Status Require(bool condition, absl::string_view what) {
  return condition ? absl::OkStatus() : absl::InvalidArgumentError(absl::StrCat("bad ", what));
}

absl::Status InRange(absl::string_view name, uint64_t value, uint64_t least, uint64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", value, "; it must be from ", least, " to ", most));
}

absl::Status TimeoutInRange(absl::string_view name, uint64_t value_ms, milliseconds least) {
  if (value_ms >= static_cast<uint64_t>(least.count()) &&
      value_ms <= static_cast<uint64_t>(kMaxTimeout.count())) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(name, " is ", value_ms, " ms; it must be from ",
                                                 base::FormatDuration(least), " to a year"));
}

bool IsWeight(double weight) { return std::isfinite(weight) && weight >= 0; }

absl::Status Validate(const v1::Progress& progress) {
  return Require(progress.settled() <= progress.issued() &&
                     progress.waiting_in() <= progress.issued() &&
                     progress.description().size() <= kMaxTextBytes,
                 "progress of collectives");
}

absl::Status Validate(const google::protobuf::RepeatedPtrField<v1::Metric>& metrics) {
  RETURN_IF_ERROR(Require(metrics.size() <= kMaxMetrics, "number of metrics"));
  for (const v1::Metric& metric : metrics) RETURN_IF_ERROR(protocol::Validate(metric));
  return absl::OkStatus();
}

absl::Status Validate(const v1::Vote& vote) {
  RETURN_IF_ERROR(Validate(vote.metrics()));
  const v1::Cause::Kind kind = vote.cause().kind();
  const bool has_reason = kind == v1::Cause::KIND_LINK || kind == v1::Cause::KIND_VETO ||
                          kind == v1::Cause::KIND_MISMATCH;
  return Require((vote.yes() || has_reason) && vote.cause().text().size() <= kMaxTextBytes &&
                     vote.suspect().size() <= kMaxNameBytes,
                 "reason for a vote");
}

absl::Status Validate(const google::protobuf::RepeatedPtrField<v1::StateHash>& hashes) {
  const auto fits = [](const v1::StateHash& hash) { return hash.name().size() <= kMaxTextBytes; };
  return Require(hashes.size() <= kMaxStateHashes && std::ranges::all_of(hashes, fits),
                 "list of state hashes");
}

absl::Status Validate(const v1::Join& join) {
  RETURN_IF_ERROR(protocol::Validate(join.ledger()));
  RETURN_IF_ERROR(Require(std::cmp_less_equal(join.held_size(), kMaxBatchesPerStep), "batch list"));
  return Validate(join.hashes());
}

absl::Status Validate(const v1::Capabilities& capabilities) {
  const auto bounded = [](const google::protobuf::RepeatedPtrField<std::string>& names) {
    return names.size() <= kMaxCapabilities && std::ranges::all_of(names, [](const auto& name) {
             return name.size() <= kMaxNameBytes;
           });
  };
  return Require(bounded(capabilities.offers()) && bounded(capabilities.needs()),
                 "list of capabilities");
}

absl::Status ValidateUpTo(const v1::Ledger& ledger, uint64_t most) {
  const auto& returned = ledger.returned();
  return Require(ledger.next() <= most &&
                     std::cmp_less_equal(returned.size(), kMaxBatchesPerStep) &&
                     std::ranges::adjacent_find(returned, std::greater_equal()) == returned.end() &&
                     (returned.empty() || *returned.rbegin() < ledger.next()),
                 "batch ledger");
}

// A plan's numbers may be a little higher than any that a rank reported, so its limits are too.
absl::Status Validate(const v1::Plan& plan) {
  RETURN_IF_ERROR(ValidateUpTo(plan.ledger(), kMaxBatchIndex));
  RETURN_IF_ERROR(ValidateUpTo(plan.ledger_after_first(), kMaxBatchIndex + 2 * kMaxBatchesPerStep));
  return Require(plan.epoch() > 0 && plan.epoch() < 2 * kMaxCount && plan.step() < 2 * kMaxCount &&
                     plan.holders() > 0 &&
                     uint64_t{plan.holders()} + plan.spares() + plan.rolling() <= plan.members() &&
                     plan.members() <= kMaxReplicas &&
                     plan.batches_per_step() <= kMaxBatchesPerStep,
                 "plan");
}

// `ranks` is the size of the replica, if the member does not list them.
absl::Status Validate(const v1::Member& member, const v1::Plan& plan, uint32_t ranks = 0) {
  if (ranks == 0) ranks = member.ranks_size();
  return Require(member.index() < plan.members() && member.donor() < plan.holders() && ranks > 0 &&
                     ranks <= kMaxRanksPerReplica &&
                     member.batch_count() <= plan.batches_per_step(),
                 "member");
}

absl::Status Validate(const google::protobuf::RepeatedPtrField<v1::Member>& members,
                      const v1::Plan& plan) {
  RETURN_IF_ERROR(Require(std::cmp_equal(members.size(), plan.members()), "member count"));
  std::set<std::string> names;
  for (const v1::Member& member : members) {
    RETURN_IF_ERROR(Validate(member, plan));
    RETURN_IF_ERROR(Require(member.index() == names.size() &&
                                names.insert(member.replica()).second &&
                                member.ranks_size() == members[0].ranks_size(),
                            "member list"));
  }
  return absl::OkStatus();
}

absl::Status Validate(const v1::PreparedChange& change, const v1::JobRecord& record) {
  RETURN_IF_ERROR(Validate(change.plan()));
  RETURN_IF_ERROR(Validate(change.members(), change.plan()));
  return Require(change.epoch() > 0 && change.epoch() < change.plan().epoch() &&
                     change.commits() > 0 && change.commits() <= kMaxCount &&
                     change.plan().history() == record.history(),
                 "prepared change");
}

}  // namespace

absl::Status ValidateName(absl::string_view what, absl::string_view name) {
  // Control characters are allowed, since whatever shows a name escapes them.
  std::string plain(name);
  std::ranges::replace_if(plain, [](char c) { return c != '\0' && absl::ascii_iscntrl(c); }, ' ');
  if (!name.empty() && name.size() <= kMaxNameBytes && base::Printable(plain) == plain) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(what, " is ", base::Quoted(name),
                                                 "; it must be 1 to ", kMaxNameBytes,
                                                 " bytes of UTF-8 text"));
}

absl::Status ValidateNode(absl::string_view node) {
  return Require(!node.empty() && node.size() <= kMaxAddressBytes && base::Printable(node) == node,
                 absl::StrCat("node name; it must be 1 to ", kMaxAddressBytes, " printable bytes"));
}

absl::Status Validate(const v1::Settings& s) {
  RETURN_IF_ERROR(InRange("ranks_per_replica", s.ranks_per_replica(), 1, kMaxRanksPerReplica));
  const uint32_t most = std::min(kMaxReplicas, kMaxRanksPerJob / s.ranks_per_replica());
  RETURN_IF_ERROR(InRange("min_replicas", s.min_replicas(), 1, most));
  if (s.max_replicas() != 0) {
    RETURN_IF_ERROR(InRange("max_replicas", s.max_replicas(), s.min_replicas(), kMaxReplicas));
  }
  if (s.global_batches() == 0) {
    RETURN_IF_ERROR(InRange("batches_per_replica", s.batches_per_replica(), 1,
                            kMaxBatchesPerStep / s.min_replicas()));
  } else if (s.batches_per_replica() != 0) {
    return absl::InvalidArgumentError(
        "batches_per_replica and global_batches are both set; set only one");
  }
  RETURN_IF_ERROR(InRange("global_batches", s.global_batches(), 0, kMaxBatchesPerStep));
  RETURN_IF_ERROR(
      TimeoutInRange("heartbeat_timeout", s.heartbeat_timeout_ms(), kMinHeartbeatTimeout));
  RETURN_IF_ERROR(TimeoutInRange("straggler_timeout", s.straggler_timeout_ms(), milliseconds(1)));
  RETURN_IF_ERROR(TimeoutInRange("restart_grace", s.restart_grace_ms(), milliseconds(0)));
  RETURN_IF_ERROR(TimeoutInRange("retry_timeout", s.retry_timeout_ms(), milliseconds(0)));
  if (s.balance_by_speed() && s.global_batches() == 0) {
    return absl::InvalidArgumentError(
        "balance is speed, which divides global_batches; set that too, or use balance even");
  }
  return InRange("max_retries", s.max_retries(), 1, INT32_MAX);
}

absl::Status Validate(const v1::Ledger& ledger) { return ValidateUpTo(ledger, kMaxBatchIndex); }

absl::Status Validate(const v1::Metric& metric) {
  RETURN_IF_ERROR(ValidateName("a metric's name", metric.name()));
  RETURN_IF_ERROR(Require(v1::Metric::Op_IsValid(metric.op()) && metric.op() != 0, "operation"));
  return Require(IsWeight(metric.weight()), "weight; it must be finite and not negative");
}

absl::Status Validate(const v1::Hello& hello) {
  RETURN_IF_ERROR(Validate(hello.capabilities()));
  RETURN_IF_ERROR(ValidateName("job", hello.job()));
  if (!hello.run_id().empty()) RETURN_IF_ERROR(ValidateName("run_id", hello.run_id()));
  RETURN_IF_ERROR(ValidateName("replica", hello.replica()));
  if (!hello.node().empty()) RETURN_IF_ERROR(ValidateNode(hello.node()));
  RETURN_IF_ERROR(Validate(hello.settings()));
  RETURN_IF_ERROR(InRange("rank", hello.rank(), 0, hello.settings().ranks_per_replica() - 1));
  const v1::Endpoint& endpoint = hello.endpoint();
  RETURN_IF_ERROR(
      Require(!endpoint.address().empty() && endpoint.address().size() <= kMaxAddressBytes,
              "data address"));
  RETURN_IF_ERROR(Require(endpoint.incarnation() != 0, "incarnation"));
  return Require(hello.term() < kMaxTerm && hello.epoch() < kMaxCount &&
                     endpoint.birth() >> 32 <= hello.term(),
                 "term, epoch or birth");
}

absl::Status Validate(const v1::Report& report, size_t ranks) {
  RETURN_IF_ERROR(Require(HasFiguresOf(report, ranks) &&
                              std::ranges::all_of(report.figures().metric_weights(), IsWeight),
                          "figures of the merged ranks"));
  RETURN_IF_ERROR(
      Require(std::max({report.round(), report.commits(), report.position().step()}) < kMaxCount,
              "round or step"));
  if (report.has_vote()) RETURN_IF_ERROR(Validate(report.vote()));
  if (report.has_join()) RETURN_IF_ERROR(Validate(report.join()));
  RETURN_IF_ERROR(Validate(report.metrics()));
  RETURN_IF_ERROR(Require(std::cmp_less_equal(report.links().failed_size(), kFullMeshLimit) &&
                              report.links().error().size() <= kMaxTextBytes,
                          "result of a link test"));
  RETURN_IF_ERROR(Validate(report.audit().hashes()));
  if (report.proposal().value().size() > kMaxProposalBytes) {
    return absl::InvalidArgumentError("the proposed value is too long");
  }
  RETURN_IF_ERROR(Require(report.data_order().size() <= kMaxTextBytes, "order of the data"));
  RETURN_IF_ERROR(Validate(report.lane()));
  RETURN_IF_ERROR(Validate(report.replica()));
  return Validate(report.gradients());
}

absl::Status Validate(const v1::Quorum& quorum) {
  RETURN_IF_ERROR(Validate(quorum.plan()));
  RETURN_IF_ERROR(Validate(quorum.member(), quorum.plan(), quorum.ranks()));
  RETURN_IF_ERROR(Require(std::cmp_less(quorum.more_donors_size(), kMaxDonors), "list of donors"));
  return Require(std::ranges::all_of(quorum.lane(),
                                     [&](const v1::Peer& peer) {
                                       return peer.index() < quorum.plan().members() &&
                                              peer.index() != quorum.member().index();
                                     }),
                 "lane");
}

absl::Status Validate(const v1::JobRecord& record) {
  RETURN_IF_ERROR(Validate(record.settings()));
  RETURN_IF_ERROR(Require(record.term() <= kMaxTerm && record.history() != 0, "term or history"));
  if (record.has_plan()) RETURN_IF_ERROR(Validate(record.plan()));
  RETURN_IF_ERROR(Validate(record.members(), record.plan()));
  if (record.has_prepared()) RETURN_IF_ERROR(Validate(record.prepared(), record));
  for (const v1::PastEpoch& past : record.past()) {
    RETURN_IF_ERROR(Require(
        past.epoch() > 0 && past.epoch() <= record.plan().epoch() && past.commits() <= kMaxCount,
        "past epoch"));
    for (const v1::Member& member : past.unclaimed()) {
      RETURN_IF_ERROR(Validate(member, past.plan()));
    }
  }
  return absl::OkStatus();
}

absl::Status Validate(const v1::Selector& selector) {
  if (selector.replica().empty() ? selector.node().empty() : selector.job().empty()) {
    return absl::InvalidArgumentError("give a job and a replica, or a node");
  }
  if (!selector.job().empty()) RETURN_IF_ERROR(ValidateName("job", selector.job()));
  if (!selector.replica().empty()) RETURN_IF_ERROR(ValidateName("replica", selector.replica()));
  if (!selector.node().empty()) RETURN_IF_ERROR(ValidateNode(selector.node()));
  return Require(std::cmp_less_equal(selector.incarnations_size(), kMaxRanksPerReplica),
                 "number of incarnations");
}

std::string Difference(const v1::Settings& here, const v1::Settings& job) {
  std::vector<std::string> differences;
  const auto compare = [&](absl::string_view name, auto field, auto show) {
    if ((here.*field)() == (job.*field)()) return;
    differences.push_back(absl::StrCat(name, " is ", show((here.*field)()), " here and ",
                                       show((job.*field)()), " in the job"));
  };
  const auto number = [](uint32_t value) { return absl::StrCat(value); };
  const auto optional = [](uint32_t value) { return value == 0 ? "unset" : absl::StrCat(value); };
  const auto time = [](uint64_t ms) { return base::FormatDuration(milliseconds(ms)); };
  compare("ranks_per_replica", &v1::Settings::ranks_per_replica, number);
  compare("min_replicas", &v1::Settings::min_replicas, number);
  compare("max_replicas", &v1::Settings::max_replicas, optional);
  compare("batches_per_replica", &v1::Settings::batches_per_replica, optional);
  compare("global_batches", &v1::Settings::global_batches, optional);
  compare("heartbeat_timeout", &v1::Settings::heartbeat_timeout_ms, time);
  compare("straggler_timeout", &v1::Settings::straggler_timeout_ms, time);
  compare("restart_grace", &v1::Settings::restart_grace_ms, time);
  compare("max_retries", &v1::Settings::max_retries, number);
  // A trainer of the first release has no retry_timeout, and cannot leave max_retries unset.
  if (here.retry_timeout_ms() != 0 && job.retry_timeout_ms() != 0) {
    compare("retry_timeout", &v1::Settings::retry_timeout_ms, time);
    if (here.max_retries() == job.max_retries()) {
      compare("max_retries", &v1::Settings::max_retries_unset,
              [](bool unset) { return unset ? "unset" : "set"; });
    }
  }
  compare("balance", &v1::Settings::balance_by_speed,
          [](bool by_speed) { return by_speed ? "speed" : "even"; });
  compare("encrypt", &v1::Settings::encrypt, [](bool on) { return on ? "true" : "false"; });
  compare("audit_every", &v1::Settings::audit_every, number);
  return absl::StrJoin(differences, ", ");
}

}  // namespace lightship::protocol
