#include "lib/protocol/lighthouse/diagnosis.h"

#include <algorithm>
#include <iterator>
#include <limits>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {
namespace {

const v1::Progress& ProgressOf(const RankView& view, Group group) {
  if (group == Group::kLane) return view.report->lane();
  return group == Group::kReplica ? view.report->replica() : view.report->gradients();
}

std::string NameOf(const RankView& view) { return RankName(*view.replica, view.rank); }

// Such as "2 collectives".
std::string Count(uint64_t count, Group group) {
  return absl::StrCat(count, group == Group::kGradients ? " gradient" : "",
                      count == 1 ? " collective" : " collectives",
                      group == Group::kReplica ? " inside the replica" : "");
}

std::string Summary(const v1::Progress& progress, Group group) {
  const std::string count = Count(progress.issued() - progress.settled(), group);
  if (progress.description().empty()) return count;
  return absl::StrCat(count, " (the last: ", progress.description(), ")");
}

// Whether `view` has gone so far that it will never join the collective that `waiter` is in.
bool MovedOn(const RankView& view, const RankView& waiter, Group group) {
  return view.report->has_join() || view.report->finished() ||
         (ProgressOf(view, group).closed() && view.report->round() >= waiter.report->round());
}

v1::Cause DescribeSkip(const std::vector<RankView>& ranks, const RankView& skipper,
                       const RankView& waiter, Group group) {
  const v1::Progress& waiting = ProgressOf(waiter, group);
  const v1::Progress& skipped = ProgressOf(skipper, group);
  std::vector<std::string> waiters;
  for (const RankView& view : ranks) {
    if (ProgressOf(view, group).waiting_in() == waiting.waiting_in()) {
      waiters.push_back(NameOf(view));
    }
  }
  const uint64_t base = std::min(waiting.settled(), skipped.issued());
  return MakeCause(
      v1::Cause::KIND_MISMATCH,
      absl::StrCat("step ", waiter.report->position().step(), ": ", NameOf(skipper),
                   skipped.closed() ? " voted after " : " went on after ",
                   Count(skipped.issued() - base, group), ", while ", base::ListOf(waiters),
                   waiters.size() == 1 ? " waits" : " wait", " in number ",
                   waiting.waiting_in() - base, " (", waiting.description(), ")",
                   skipped.description().empty() ? "" : "; its last was ", skipped.description()));
}

// Such as "collective 3 (allreduce of 8 float32)".
std::string Awaited(const RankView& waiter, Group group) {
  const v1::Progress& progress = ProgressOf(waiter, group);
  return absl::StrCat(group == Group::kGradients ? "gradient " : "", "collective ",
                      progress.waiting_in() - std::min(progress.settled(), progress.waiting_in()),
                      group == Group::kReplica ? " inside the replica" : "", " (",
                      progress.description(), ")");
}

// Describes a collective that one of `waiters` is in and `late` has yet to issue, if there is one.
std::string Unreached(const RankView& late, const std::vector<RankView>& waiters, uint64_t epoch) {
  for (const Group group : {Group::kReplica, Group::kLane, Group::kGradients}) {
    const uint64_t issued = late.report->epoch() == epoch ? ProgressOf(late, group).issued() : 0;
    for (const RankView& waiter : waiters) {
      const bool together = group == Group::kReplica ? waiter.replica == late.replica
                                                     : waiter.rank <= late.rank &&
                                                           late.rank <= waiter.rank + waiter.more;
      if (together && ProgressOf(waiter, group).waiting_in() > issued) {
        return Awaited(waiter, group);
      }
    }
  }
  return "";
}

// Whether some rank waits in a collective that its whole lane has entered.
bool AnyLinkStalls(const std::vector<const Replica*>& members, uint64_t epoch) {
  for (size_t lane = 0; lane < members.front()->ranks.size(); ++lane) {
    for (const auto group : {&v1::Report::lane, &v1::Report::gradients}) {
      uint64_t entered = std::numeric_limits<uint64_t>::max();
      uint64_t first_awaited = entered;
      for (const Replica* member : members) {
        const v1::Report* report = member->ranks[lane].report.get();
        const v1::Progress& progress = report != nullptr && report->epoch() == epoch
                                           ? (report->*group)()
                                           : v1::Progress::default_instance();
        entered = std::min(entered, progress.issued());
        if (progress.waiting_in() != 0)
          first_awaited = std::min(first_awaited, progress.waiting_in());
      }
      if (first_awaited <= entered) return true;
    }
  }
  return false;
}

}  // namespace

std::string DescribeHoldup(const std::vector<RankView>& ranks, uint64_t epoch, uint64_t round,
                           uint64_t step, Duration waited) {
  std::vector<RankView> waiters;
  std::vector<RankView> busy;
  bool some_voted = false;
  for (const RankView& view : ranks) {
    const v1::Report& report = *view.report;
    const bool here = report.epoch() == epoch && report.round() == round;
    if (here && report.has_vote()) {
      some_voted = true;
    } else {
      (WaitsInCollective(report) && report.epoch() == epoch ? waiters : busy).push_back(view);
    }
  }
  const std::string time = base::FormatDuration(waited);
  if (busy.empty()) {
    if (waiters.empty()) return "";
    const RankView& first = waiters.front();
    const Group group = first.report->lane().waiting_in() != 0        ? Group::kLane
                        : first.report->gradients().waiting_in() != 0 ? Group::kGradients
                                                                      : Group::kReplica;
    return absl::StrCat(NameOf(first), " has been in ", Awaited(first, group), " for ", time,
                        " although no rank is late; check the network between the replicas");
  }
  const bool excused = busy.front().report->excused();
  const char* excuse = excused ? ", and has extended its deadline" : "";
  if (waiters.empty() && !some_voted) {
    return absl::StrCat("every replica has been computing step ", step, " for ", time);
  }
  size_t more = busy.size() - 1;
  for (const RankView& view : busy) more += view.more;
  const std::string who =
      NameOf(busy.front()) + (more == 0 ? " has" : absl::StrCat(", like ", more, " more, has"));
  const std::string collective = Unreached(busy.front(), waiters, epoch);
  if (collective.empty()) {
    return absl::StrCat(who, " not voted on step ", step, " for ", time, excuse);
  }
  return absl::StrCat(who, " not reached ", collective, " for ", time, excuse);
}

bool WaitsInLane(const v1::Report& report) {
  return report.lane().waiting_in() != 0 || report.gradients().waiting_in() != 0;
}

bool WaitsInCollective(const v1::Report& report) {
  return WaitsInLane(report) || report.replica().waiting_in() != 0;
}

std::optional<v1::Cause> CompareVotes(const RankView& a, const RankView& b, Group group) {
  if (ProgressOf(a, group).digest() == ProgressOf(b, group).digest()) return std::nullopt;
  return MakeCause(v1::Cause::KIND_MISMATCH,
                   absl::StrCat("step ", a.report->position().step(), ": ", NameOf(a),
                                " voted after ", Summary(ProgressOf(a, group), group), ", but ",
                                NameOf(b), " after ", Summary(ProgressOf(b, group), group)));
}

std::optional<v1::Cause> CompareDataOrders(const RankView& a, const RankView& b) {
  const auto [in_a, in_b] = std::ranges::mismatch(a.report->data_order(), b.report->data_order());
  if (in_a == a.report->data_order().end() || in_b == b.report->data_order().end()) {
    return std::nullopt;
  }
  return MakeCause(
      v1::Cause::KIND_MISMATCH,
      absl::StrCat("step ", a.report->position().step(), ": ", NameOf(a), " reads ",
                   a.report->data_order(), ", but ", NameOf(b), " ", b.report->data_order(),
                   "; samples would be repeated and skipped, so read the same data in "
                   "the same way on every replica"));
}

std::optional<v1::Cause> FindStuck(const std::vector<RankView>& ranks, Group group) {
  const auto waiter = std::ranges::max_element(
      ranks, {}, [&](const RankView& view) { return ProgressOf(view, group).waiting_in(); });
  if (waiter == ranks.end() || ProgressOf(*waiter, group).waiting_in() == 0) return std::nullopt;
  for (const RankView& view : ranks) {
    if (ProgressOf(view, group).failed()) {
      return MakeCause(v1::Cause::KIND_LINK, "a collective failed on " + NameOf(view));
    }
    if (MovedOn(view, *waiter, group) &&
        ProgressOf(view, group).issued() < ProgressOf(*waiter, group).waiting_in()) {
      return DescribeSkip(ranks, view, *waiter, group);
    }
  }
  return std::nullopt;
}

std::vector<const Replica*> FindStragglers(const std::vector<const Replica*>& members,
                                           uint64_t epoch, uint64_t round) {
  const auto in_round = [&](const v1::Report* report) {
    return report != nullptr && report->epoch() == epoch && report->round() == round;
  };
  const auto issued = [&](const RankState& rank) {
    const v1::Report* report = rank.report.get();
    return in_round(report) ? report->lane().issued() + report->gradients().issued() : 0;
  };
  const auto waits = [&](const RankState& rank) {
    return rank.report != nullptr && rank.report->epoch() == epoch && WaitsInLane(*rank.report);
  };
  const auto works = [&](const RankState& rank) {
    return !waits(rank) && !(in_round(rank.report.get()) && rank.report->has_vote());
  };

  // One waiting rank excuses its whole replica, since the others may be waiting for it in a
  // collective of the framework's own, which no report shows.
  std::vector<const Replica*> idle;
  std::ranges::copy_if(members, std::back_inserter(idle), [&](const Replica* member) {
    return std::ranges::any_of(member->ranks, works) && std::ranges::none_of(member->ranks, waits);
  });
  if (!idle.empty()) return idle;

  if (AnyLinkStalls(members, epoch)) return {};

  // Every replica waits in some lane. The ones at fault have a rank that has yet to enter a
  // collective which others have.
  std::vector<uint64_t> most(members.front()->ranks.size());
  for (const Replica* member : members) {
    for (size_t lane = 0; lane < most.size(); ++lane) {
      most[lane] = std::max<uint64_t>(most[lane], issued(member->ranks[lane]));
    }
  }
  std::vector<const Replica*> behind;
  std::ranges::copy_if(members, std::back_inserter(behind), [&](const Replica* member) {
    for (size_t lane = 0; lane < most.size(); ++lane) {
      if (works(member->ranks[lane]) && issued(member->ranks[lane]) < most[lane]) return true;
    }
    return false;
  });
  return behind;
}

}  // namespace lightship::protocol
