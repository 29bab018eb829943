#include "lib/protocol/diagnosis.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/record.h"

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

// `view` will issue nothing more that could match a collective of `waiter`'s.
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

}  // namespace

bool WaitsInLane(const v1::Report& report) {
  return report.lane().waiting_in() != 0 || report.gradients().waiting_in() != 0;
}

std::optional<v1::Cause> CompareVotes(const RankView& a, const RankView& b, Group group) {
  if (ProgressOf(a, group).digest() == ProgressOf(b, group).digest()) return std::nullopt;
  return MakeCause(v1::Cause::KIND_MISMATCH,
                   absl::StrCat("step ", a.report->position().step(), ": ", NameOf(a),
                                " voted after ", Summary(ProgressOf(a, group), group), ", but ",
                                NameOf(b), " after ", Summary(ProgressOf(b, group), group)));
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
  constexpr uint64_t kVoted = std::numeric_limits<uint64_t>::max();
  std::vector<const Replica*> idle;
  std::vector<uint64_t> issued;
  for (const Replica* member : members) {
    uint64_t fewest = kVoted;
    bool waits = false;
    for (const RankState& rank : member->ranks) {
      const v1::Report* report = rank.report.get();
      if (report == nullptr || report->epoch() != epoch || report->round() != round) {
        fewest = 0;
      } else if (!report->has_vote()) {
        fewest = std::min(fewest, report->lane().issued() + report->gradients().issued());
        waits = waits || WaitsInLane(*report);
      }
    }
    // One waiting rank excuses the rest, which may be held up by it where we cannot see.
    if (fewest != kVoted && !waits) idle.push_back(member);
    issued.push_back(fewest);
  }
  if (!idle.empty()) return idle;

  // Every replica waits in some lane. The ones at fault have a rank that is furthest behind.
  const uint64_t least = std::ranges::min(issued);
  const bool some_ahead =
      std::ranges::any_of(issued, [&](uint64_t n) { return n > least && n != kVoted; });
  std::vector<const Replica*> behind;
  for (size_t i = 0; some_ahead && i < members.size(); ++i) {
    if (issued[i] == least) behind.push_back(members[i]);
  }
  return behind;
}

}  // namespace lightship::protocol
