#include "server/rpc/stream_service.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lightship/v1/session.grpc.pb.h"
#include "server/rpc/outbox.h"
#include "server/rpc/request_reader.h"

namespace lightship::server {
namespace {

// How long a stream that has ended waits for its client to read the last messages.
constexpr std::chrono::seconds kLinger{10};

constexpr Duration kStreamTimeSlice = std::chrono::milliseconds(1);
// An estimate of gRPC's own time for a read, which cannot be measured from here.
constexpr Duration kCostOfRead = std::chrono::microseconds(10);

// For the rate limit: how much unused allowance a stream may save up, and how many bytes a Hello is
// charged on top of its size.
constexpr Duration kLongestBurst = std::chrono::seconds(1);
constexpr size_t kWeightOfHello = 4096;

}  // namespace

// The service receives raw bytes, because gRPC would report a message that does not parse as the
// end of the stream.
class StreamService::RawService final
    : public v1::LighthouseService::WithRawMethod_Session<v1::LighthouseService::Service> {};

// One Session call. While it is open, it either waits in `queue_` or has a read in flight, and that
// read fails when the client goes away.
class StreamService::Call final : public Stream {
 public:
  explicit Call(StreamService& owner) : owner_(owner) {
    grpc::ServerCompletionQueue* queue = owner.loop_->queue();
    owner.service_->RequestSession(&context_, &wire_, queue, queue, &on_arrival_);
  }

  void Send(const v1::SessionResponse& response) override {
    if (state_ != State::kOpen) return;
    outbox_.Add(response);
    Touch();
    if (outbox_.bytes() <= owner_.limits_.max_queued_bytes) return;
    outbox_ = {};
    Refuse(absl::ResourceExhaustedError(absl::StrCat("the client reads too slowly: over ",
                                                     owner_.limits_.max_queued_bytes,
                                                     " bytes were waiting for it")));
  }

  void End(const absl::Status& status) override {
    if (state_ != State::kOpen) return;
    state_ = State::kEnded;
    status_ = status;
    SetDeadline(Clock::now() + kLinger);
    Touch();
  }

  void SetIdle(bool idle) override {
    if (state_ != State::kOpen) return;
    SetDeadline(idle ? Clock::now() + owner_.limits_.idle_timeout : kNever);
  }

  // Ends the stream, and logs the reason as a warning.
  void Refuse(const absl::Status& why) {
    if (state_ != State::kOpen) return;
    base::Log(base::LogLevel::kWarning, "closed the stream from ", context_.peer(), ": ",
              why.message());
    End(why);
  }

  void SetDeadline(Time deadline) {
    owner_.deadlines_.erase({std::exchange(deadline_, deadline), this});
    if (deadline != kNever) owner_.deadlines_.emplace(deadline, this);
  }

  void OnDeadline() {
    if (state_ == State::kOpen) {
      End(absl::DeadlineExceededError(
          absl::StrCat("the stream has carried no rank for ",
                       base::FormatDuration(owner_.limits_.idle_timeout), "; send a Hello first")));
    } else {
      SetDeadline(kNever);
      context_.TryCancel();
    }
  }

  // Starts the next write, if one is due. Returns true if the handler must now be told that the
  // stream has ended.
  bool Advance() {
    touched_ = false;
    const bool ended = state_ == State::kEnded;
    if (ended) state_ = State::kDraining;
    if (writing_) return ended;
    if (!outbox_.empty()) {
      const grpc::Slice bytes(outbox_.Take());
      writing_ = true;
      wire_.Write(grpc::ByteBuffer(&bytes, 1), &on_written_);
    } else if (state_ == State::kDraining) {
      state_ = State::kFinished;
      writing_ = true;
      wire_.Finish({static_cast<grpc::StatusCode>(status_.code()), std::string(status_.message())},
                   &on_written_);
    }
    return ended;
  }

  void Resume() {
    Touch();
    queued_ = false;
    used_ = {};
    HandleMessages();
  }

  bool done() const { return state_ == State::kFinished && !reading_ && !writing_ && !queued_; }

 private:
  enum class State : uint8_t {
    kAwaited,
    kOpen,
    kEnded,     // The handler has not been told yet.
    kDraining,  // The last messages are being sent.
    kFinished,  // Nothing more will be started.
  };

  void Touch() {
    if (!std::exchange(touched_, true)) owner_.touched_.push_back(this);
  }

  void OnArrival(bool ok) {
    Touch();
    state_ = ok ? State::kOpen : State::kFinished;
    if (!ok) return;
    SetIdle(true);
    owner_.Admit(*this);
    ReadNext();
  }

  void ReadNext() {
    if (state_ != State::kOpen) return;
    reading_ = true;
    wire_.Read(&incoming_, &on_read_);
  }

  void OnRead(bool ok) {
    Touch();
    reading_ = false;
    if (!ok) End(absl::OkStatus());
    if (state_ != State::kOpen) return;
    if (!incoming_.TrySingleSlice(&request_).ok() && !incoming_.DumpToSingleSlice(&request_).ok()) {
      return Refuse(absl::InvalidArgumentError("a message is malformed: it cannot be unpacked"));
    }
    incoming_.Clear();
    reader_ = RequestReader({reinterpret_cast<const char*>(request_.begin()), request_.size()});
    used_ += kCostOfRead;
    HandleMessages();
  }

  void HandleMessages() {
    for (Time now = Clock::now(); state_ == State::kOpen;) {
      if (used_ >= kStreamTimeSlice || now < throttled_until_) {
        queued_ = true;
        owner_.queue_.emplace(std::max(now, throttled_until_), this);
        return;
      }
      if (reader_.empty()) {
        request_ = {};
        return ReadNext();
      }
      if (const absl::Status status = HandleOne(now); !status.ok()) Refuse(status);
      const Time started = std::exchange(now, Clock::now());
      used_ += now - started;
    }
  }

  absl::Status HandleOne(Time now) {
    v1::RankMessage message;
    const size_t before = reader_.bytes();
    ASSIGN_OR_RETURN(const bool known, reader_.Take(message));
    if (owner_.bytes_per_second_ != 0) {
      const size_t weight = before - reader_.bytes() + (message.has_hello() ? kWeightOfHello : 0);
      throttled_until_ =
          std::max(throttled_until_, now - kLongestBurst) +
          Duration(Duration(std::chrono::seconds(1)) * weight / owner_.bytes_per_second_);
    }
    return known ? owner_.handler_.OnMessage(*this, std::move(message)) : absl::OkStatus();
  }

  void OnWritten(bool ok) {
    Touch();
    writing_ = false;
    if (ok) return;
    outbox_ = {};
    End(absl::UnavailableError("the connection broke"));
  }

  StreamService& owner_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> wire_{&context_};
  EventLoop::Completion on_arrival_ = [this](bool ok) { OnArrival(ok); };
  EventLoop::Completion on_read_ = [this](bool ok) { OnRead(ok); };
  EventLoop::Completion on_written_ = [this](bool ok) { OnWritten(ok); };
  grpc::ByteBuffer incoming_;
  grpc::Slice request_;
  RequestReader reader_;  // Points into `request_`.
  Duration used_{};       // Loop time used since the call was last in the queue.
  Time throttled_until_ = Time::min();
  Outbox outbox_;
  absl::Status status_;
  Time deadline_ = kNever;
  State state_ = State::kAwaited;
  bool reading_ = false;
  bool writing_ = false;
  bool queued_ = false;
  bool touched_ = false;
};

StreamService::StreamService(const StreamLimits& limits, size_t bytes_per_second,
                             StreamHandler& handler)
    : limits_(limits),
      bytes_per_second_(bytes_per_second),
      handler_(handler),
      service_(std::make_unique<RawService>()) {}

StreamService::~StreamService() = default;

grpc::Service* StreamService::service() const { return service_.get(); }

void StreamService::Start(EventLoop& loop) {
  loop_ = &loop;
  AwaitCall();
}

bool StreamService::Flush() {
  // Tell the handler after the loop, because it may add calls to `touched_`.
  std::vector<Call*> ended;
  for (Call* call : touched_) {
    if (call->Advance()) {
      ended.push_back(call);
    } else if (call->done()) {
      call->SetDeadline(kNever);
      calls_.erase(call);
    }
  }
  touched_.clear();
  for (Call* call : ended) handler_.OnEnd(*call);
  return !ended.empty();
}

void StreamService::Resume(Time now) {
  while (next_due() <= now) {
    queue_.extract(queue_.begin()).mapped()->Resume();
    if (Clock::now() - now >= kStreamTimeSlice) return;
  }
}

void StreamService::Tick(Time now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    deadlines_.begin()->second->OnDeadline();
  }
}

void StreamService::EndAll(const absl::Status& status) {
  closing_ = status;
  for (const auto& [call, owned] : calls_) call->End(status);
}

void StreamService::AwaitCall() {
  auto call = std::make_unique<Call>(*this);
  Call* key = call.get();
  calls_.emplace(key, std::move(call));
}

void StreamService::Admit(Call& call) {
  if (!closing_.ok()) return call.End(closing_);
  if (calls_.size() > limits_.max_streams) {
    call.Refuse(absl::ResourceExhaustedError(absl::StrCat(
        "the server already has ", limits_.max_streams, " streams, which is its limit")));
  }
  AwaitCall();
}

}  // namespace lightship::server
