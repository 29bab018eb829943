#include "lib/protocol/lighthouse/meetings.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/validate.h"

namespace lightship::protocol {
namespace {

using v1::MeetRequest;
using v1::MeetResponse;

constexpr Duration kShortestMeetInterval = std::chrono::milliseconds(250);
constexpr uint32_t kLoneAgentIntervalMs = 5000;
constexpr Duration kMeetIntervalPerAgent = std::chrono::milliseconds(1);
constexpr Duration kMeetingSweepInterval = std::chrono::seconds(1);
// What is known of an agent is dropped after this many times the silence that means it is gone.
constexpr int kSilencesUntilForgotten = 4;

MeetResponse OrderTo(MeetResponse::Order order, std::string reason = "") {
  MeetResponse response;
  response.set_order(order);
  response.set_reason(std::move(reason));
  return response;
}

}  // namespace

absl::Status Meetings::Validate(const MeetRequest& request) {
  RETURN_IF_ERROR(ValidateName("job", request.job()));
  if (!request.run_id().empty()) RETURN_IF_ERROR(ValidateName("run_id", request.run_id()));
  if (!request.replica().empty()) RETURN_IF_ERROR(ValidateName("replica", request.replica()));
  const uint32_t nodes = request.nodes();
  if (nodes == 1) return absl::OkStatus();
  if (nodes == 0 || nodes > kMaxRanksPerReplica || request.place() >= nodes ||
      request.meeting().place() >= nodes) {
    return absl::InvalidArgumentError(absl::StrCat("a replica spans 1 to ", kMaxRanksPerReplica,
                                                   " nodes, and a place must be one of them"));
  }
  if (request.state() == MeetRequest::STATE_WAITING) {
    RETURN_IF_ERROR(ValidateName("replica", request.offer().replica()));
    if (!ValidateNode(request.offer().host()).ok() || request.offer().port() > UINT16_MAX) {
      return absl::InvalidArgumentError("an agent that waits must offer a host and a port");
    }
  }
  const bool has_meeting = request.meeting().id() != 0;
  const bool known = request.state() == MeetRequest::STATE_WAITING ||
                     request.state() == MeetRequest::STATE_ENDED ||
                     (has_meeting && request.state() != MeetRequest::STATE_UNSPECIFIED);
  if (known && request.ticket() != 0) return absl::OkStatus();
  return absl::InvalidArgumentError("a request needs a ticket, a state and that state's meeting");
}

absl::StatusOr<MeetResponse> Meetings::Meet(const MeetRequest& request, Facts facts, Time now) {
  // Without a run_id, the job that has finished may be an earlier one of the same name.
  const bool finished = facts.finished && (!request.run_id().empty() || request.has_trained());
  MeetResponse response =
      OrderTo(finished ? MeetResponse::ORDER_FINISH : MeetResponse::ORDER_CARRY_ON);
  if (request.nodes() == 1) {
    response.set_ask_again_ms(kLoneAgentIntervalMs);
    return response;
  }
  Sweep(now);
  ASSIGN_OR_RETURN(Pool* const pool, Admit(request, now));
  const bool waits = request.state() == MeetRequest::STATE_WAITING;
  if (!Claim(*pool, request, now) && waits) {
    pool->waiters.erase(request.ticket());
    return absl::AbortedError(absl::StrCat("a newer agent is its node ", request.place(),
                                           "; give each replica a name of its own"));
  }
  if (request.state() == MeetRequest::STATE_ENDED || (waits && facts.cordoned && !finished)) {
    constexpr const char* kWhy = "its ranks on another node have ended";
    End(*pool, request.meeting().id(), kWhy, now);
    pool->waiters.erase(request.ticket());
    if (const auto invitation = pool->invitations.extract(request.ticket())) {
      End(*pool, invitation.mapped().meeting.id(), kWhy, now);
    }
    // It would keep the nodes that it met out of the job too.
    if (waits) response.set_reason("waiting for `lightship uncordon`: this node is cordoned");
  } else if (!waits) {
    const MeetResponse order = Attend(*pool, request, now);
    if (order.order() != MeetResponse::ORDER_CARRY_ON) response = order;
  } else if (!finished) {
    response = Wait(*pool, request, now);
  }
  response.set_ask_again_ms(static_cast<uint32_t>(interval() / std::chrono::milliseconds(1)));
  return response;
}

absl::StatusOr<Meetings::Pool*> Meetings::Admit(const MeetRequest& request, Time now) {
  const auto known = jobs_.find(request.job());
  if (known == jobs_.end() || !known->second.tickets.contains(request.ticket())) {
    if (agents_ >= kMostAgents ||
        (known != jobs_.end() && known->second.tickets.size() >= kMostAgentsPerJob)) {
      return absl::ResourceExhaustedError(absl::StrCat("a lighthouse takes ", kMostAgentsPerJob,
                                                       " agents of one job and ", kMostAgents,
                                                       " in all; use another lighthouse"));
    }
    ++agents_;
  }
  JobPools& job = jobs_[request.job()];
  const PoolKey key = {request.run_id(), request.replica(), request.nodes()};
  Ticket& ticket = job.tickets.try_emplace(request.ticket(), Ticket{key}).first->second;
  const uint64_t meeting = request.meeting().id();
  if (ticket.pool != key || (ticket.meetings.size() == 2 && !ticket.meetings.contains(meeting))) {
    return absl::InvalidArgumentError("that ticket has been used for another meeting");
  }
  ticket.meetings.insert(meeting);
  ticket.heard = now;
  return &job.pools[key];
}

// A pod whose kubelet has died runs on beside its successor. The two would take turns for ever.
bool Meetings::Claim(Pool& pool, const MeetRequest& request, Time now) const {
  if (!request.has_place()) return true;
  const uint64_t age = std::min<uint64_t>(request.age_ms(), kMaxTimeout.count());
  const Claimant self = {request.agent(), now - std::chrono::milliseconds(age), now};
  Claimant& known = pool.claimants.try_emplace(request.place(), self).first->second;
  if (known.agent != self.agent && known.born > self.born && now - known.heard < silence()) {
    return false;
  }
  known = self;
  return true;
}

MeetResponse Meetings::Wait(Pool& pool, const MeetRequest& request, Time now) const {
  End(pool, request.meeting().id(), "its ranks on another node have ended", now);
  const auto invitation = [&]() -> const v1::Meeting* {
    const auto found = pool.invitations.find(request.ticket());
    if (found == pool.invitations.end()) return nullptr;
    const auto meeting = pool.meetings.find(found->second.meeting.id());
    const bool open = meeting != pool.meetings.end() && meeting->second.ending.empty();
    return open ? &found->second.meeting : nullptr;
  };
  if (invitation() == nullptr) {
    if (!request.replica().empty()) {
      for (const auto& [id, meeting] : pool.meetings) {
        End(pool, id, "another of its nodes has been started again", now);
      }
    }
    Waiter& waiter = pool.waiters[request.ticket()];
    waiter.place = request.has_place() ? std::optional(request.place()) : std::nullopt;
    waiter.offer = request.offer();
    waiter.heard = now;
    const size_t missing = Form(pool, request.nodes(), now);
    if (invitation() == nullptr) {
      return OrderTo(MeetResponse::ORDER_CARRY_ON,
                     absl::StrCat("waiting for ", std::max<size_t>(missing, 1), " more of its ",
                                  request.nodes(), " nodes"));
    }
  }
  MeetResponse response = OrderTo(MeetResponse::ORDER_START);
  *response.mutable_meeting() = *invitation();
  return response;
}

size_t Meetings::Form(Pool& pool, uint32_t nodes, Time now) const {
  if (pool.waiters.size() < nodes) return nodes - pool.waiters.size();
  std::erase_if(pool.waiters, [&](const auto& w) { return now - w.second.heard >= silence(); });
  // Of two waiters for one place, the one that spoke last is the successor.
  std::vector<uint64_t> tickets(nodes);
  for (const auto& [ticket, waiter] : pool.waiters) {
    if (!waiter.place) continue;
    uint64_t& holder = tickets[*waiter.place];
    if (holder == 0 || pool.waiters[holder].heard < waiter.heard) holder = ticket;
  }
  auto empty = tickets.begin();
  for (const auto& [ticket, waiter] : pool.waiters) {
    empty = std::find(empty, tickets.end(), 0);
    if (!waiter.place && empty != tickets.end()) *empty = ticket;
  }
  if (const size_t missing = std::ranges::count(tickets, 0); missing > 0) return missing;

  // A ticket can be invited again if it never heard of a meeting, so it cannot serve as the id.
  v1::Meeting meeting = pool.waiters[tickets.front()].offer;
  meeting.set_id((tickets.front() + now.time_since_epoch().count()) | 1);
  while (pool.meetings.contains(meeting.id())) meeting.set_id(meeting.id() + 2);
  Meeting& formed = pool.meetings[meeting.id()];
  formed.heard = now;
  for (uint32_t place = 0; place < nodes; ++place) {
    meeting.set_place(place);
    pool.invitations[tickets[place]] = {meeting, now};
    pool.waiters.erase(tickets[place]);
    formed.nodes[place] = {.heard = now, .heard_since = now};
  }
  return 0;
}

MeetResponse Meetings::Attend(Pool& pool, const MeetRequest& request, Time now) const {
  pool.invitations.erase(request.ticket());
  Meeting& meeting = pool.meetings[request.meeting().id()];
  meeting.heard = now;
  if (!meeting.ending.empty()) return OrderTo(MeetResponse::ORDER_RESTART, meeting.ending);

  const auto [entry, first] = meeting.nodes.try_emplace(request.meeting().place());
  Node& self = entry->second;
  if (first || now - self.heard >= silence() / 2) self.heard_since = now;
  self.heard = now;
  self.drained = request.state() == MeetRequest::STATE_DRAINED;
  meeting.finishing = meeting.finishing || request.state() == MeetRequest::STATE_FINISHED;
  // Of two meetings under one name, at most one is whole. The other missed its end in an outage.
  const bool named = !request.replica().empty();
  const bool rivalled = named && std::ranges::any_of(pool.meetings, [&](const auto& other) {
                          return &other.second != &meeting && other.second.ending.empty() &&
                                 now - other.second.heard < silence() / 2;
                        });
  if (!self.drained && (meeting.finishing || (named && !rivalled))) {
    return OrderTo(MeetResponse::ORDER_CARRY_ON);
  }

  const auto newcomer = std::ranges::find_if(pool.waiters, [&](const auto& waiter) {
    return !waiter.second.vacancy_made && now - waiter.second.heard < silence() / 2;
  });
  const bool replaceable = !self.drained && newcomer != pool.waiters.end();
  const Duration limit =
      self.drained || replaceable || rivalled ? silence() : kLongestOutage + silence();
  uint32_t drained = 0;
  uint32_t present = 0;
  for (const auto& [place, node] : meeting.nodes) {
    drained += node.drained ? 1 : 0;
    present += node.drained || now - node.heard < limit ? 1 : 0;
  }
  if (drained == request.nodes()) return OrderTo(MeetResponse::ORDER_LEAVE);
  // A node that has itself just come back cannot tell an outage from a death.
  if (present == request.nodes() || now - self.heard_since < limit) {
    return OrderTo(MeetResponse::ORDER_CARRY_ON);
  }
  if (replaceable) newcomer->second.vacancy_made = true;
  meeting.ending = "another of its nodes has gone silent";
  return OrderTo(MeetResponse::ORDER_RESTART, meeting.ending);
}

void Meetings::End(Pool& pool, uint64_t meeting, const char* why, Time now) {
  if (meeting == 0) return;
  Meeting& ended = pool.meetings[meeting];
  if (!ended.ending.empty()) return;
  ended.ending = why;
  ended.heard = now;
}

void Meetings::Sweep(Time now) {
  if (now < next_sweep_) return;
  next_sweep_ = now + kMeetingSweepInterval;
  const Time gone = now - silence();
  const Time forgotten = now - kSilencesUntilForgotten * silence();
  for (auto& [name, job] : jobs_) {
    agents_ -= std::erase_if(job.tickets, [&](auto& t) { return t.second.heard < forgotten; });
    for (auto& [key, pool] : job.pools) {
      std::erase_if(pool.waiters, [&](auto& w) { return w.second.heard < gone; });
      std::erase_if(pool.claimants, [&](auto& c) { return c.second.heard < gone; });
      std::erase_if(pool.invitations, [&](auto& i) { return i.second.made < forgotten; });
      std::erase_if(pool.meetings, [&](auto& m) { return m.second.heard < forgotten; });
    }
    std::erase_if(job.pools, [](const auto& pool) {
      return pool.second.waiters.empty() && pool.second.meetings.empty();
    });
  }
  std::erase_if(jobs_, [](const auto& job) { return job.second.tickets.empty(); });
}

Duration Meetings::interval() const {
  return std::max(kShortestMeetInterval, static_cast<int64_t>(agents_) * kMeetIntervalPerAgent);
}

}  // namespace lightship::protocol
