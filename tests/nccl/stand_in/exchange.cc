#include "tests/nccl/stand_in/exchange.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <set>
#include <type_traits>

#include "lib/collective/kernels/float16.h"
#include "tests/nccl/stand_in/device.h"

namespace lightship::stand_in {
namespace {

using collective::cuda::NcclId;
using collective::cuda::NcclOp;
using collective::cuda::NcclType;

struct Rendezvous {
  pid_t process;
  int listener;
  socklen_t length;
  sockaddr_un address;
};
static_assert(sizeof(Rendezvous) <= sizeof(NcclId));

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// Calls bind or connect with a name that has no file.
template <typename Call>
bool AtName(Call call, int socket, const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return call(socket, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0;
}

// As NCCL's, a maximum or minimum drops a NaN.
template <typename T>
T Combine(T a, T b, NcclOp op) {
  if constexpr (std::is_floating_point_v<T>) {
    return op == NcclOp::kSum ? a + b : op == NcclOp::kMax ? std::fmax(a, b) : std::fmin(a, b);
  } else {
    if (op == NcclOp::kSum) return static_cast<T>(static_cast<uint64_t>(a) + b);
    return op == NcclOp::kMax ? std::max(a, b) : std::min(a, b);
  }
}

template <typename T, typename Function = T(T, T, NcclOp)>
void Accumulate(std::vector<std::byte>& total, const std::vector<std::byte>& term, NcclOp op,
                Function combine = Combine<T>) {
  auto* out = reinterpret_cast<T*>(total.data());
  const auto* in = reinterpret_cast<const T*>(term.data());
  for (size_t i = 0; i < total.size() / sizeof(T); ++i) out[i] = combine(out[i], in[i], op);
}

template <auto kWiden, auto kNarrow>
uint16_t CombineHalves(uint16_t a, uint16_t b, NcclOp op) {
  return kNarrow(Combine(kWiden(a), kWiden(b), op));
}

void AddTerm(std::vector<std::byte>& total, const std::vector<std::byte>& term,
             const NcclCall& call) {
  namespace c = collective;
  const NcclOp op = call.op;
  // clang-format off
  switch (call.type) {
    case NcclType::kUInt8: return Accumulate<uint8_t>(total, term, op);
    case NcclType::kInt32: return Accumulate<int32_t>(total, term, op);
    case NcclType::kInt64: return Accumulate<int64_t>(total, term, op);
    case NcclType::kFloat32: return Accumulate<float>(total, term, op);
    case NcclType::kFloat64: return Accumulate<double>(total, term, op);
    case NcclType::kFloat16:
      return Accumulate<uint16_t>(total, term, op, CombineHalves<c::HalfToFloat, c::FloatToHalf>);
    case NcclType::kBFloat16:
      return Accumulate<uint16_t>(total, term, op, CombineHalves<c::BFloatToFloat, c::FloatToBFloat>);
  }
  // clang-format on
}

}  // namespace

size_t SizeOf(NcclType type) {
  constexpr std::array<size_t, 10> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return kSizes.at(static_cast<size_t>(type));
}

NcclId Exchange::MakeId() {
  Rendezvous at = {getpid(), NewSocket(), sizeof(sockaddr_un), {.sun_family = AF_UNIX}};
  auto* address = reinterpret_cast<sockaddr*>(&at.address);
  // An address with no name gets a fresh one from the kernel.
  Enforce(bind(at.listener, address, sizeof(sa_family_t)) == 0 && listen(at.listener, 64) == 0 &&
              getsockname(at.listener, address, &at.length) == 0,
          "cannot listen");
  NcclId id{};
  std::memcpy(&id, &at, sizeof(at));
  return id;
}

bool Exchange::Connect(const NcclId& id, uint64_t gpu, bool& duplicate) {
  Rendezvous at{};
  std::memcpy(&at, &id, sizeof(at));
  Enforce(at.address.sun_family == AF_UNIX, "an id was used that NCCL did not make");
  name_ = std::string(&at.address.sun_path[1]) + "-" + std::to_string(at.process) + "-";
  listener_ = NewSocket();
  Enforce(AtName(bind, listener_, name_ + std::to_string(rank_)) && listen(listener_, 64) == 0,
          "an id was used twice");
  struct {
    int rank;
    int size;
    uint64_t gpu;
  } hello = {rank_, size_, gpu};
  if (rank_ != 0) {
    links_ = {NewSocket()};
    return connect(links_[0], reinterpret_cast<sockaddr*>(&at.address), at.length) == 0 &&
           Move(links_[0], POLLOUT, &hello, sizeof(hello)) &&
           Move(links_[0], POLLIN, &duplicate, 1);
  }
  Enforce(at.process == getpid(), "the id was not made by rank 0");
  links_.assign(size_ - 1, -1);
  std::set<uint64_t> gpus = {gpu};
  int joined = 1;
  for (; joined < size_ && Await(at.listener, POLLIN); ++joined) {
    const int link = accept4(at.listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (!Move(link, POLLIN, &hello, sizeof(hello))) {
      close(link);
      break;
    }
    Enforce(hello.size == size_ && links_.at(hello.rank - 1) < 0,
            "ranks disagree on a communicator");
    links_[hello.rank - 1] = link;
    duplicate = !gpus.insert(hello.gpu).second || duplicate;
  }
  close(at.listener);
  return joined == size_ &&
         std::ranges::all_of(links_, [&](int link) { return Move(link, POLLOUT, &duplicate, 1); });
}

bool Exchange::Send(int peer, const std::byte* data, uint64_t bytes) {
  if (int rank = rank_; !to_.contains(peer)) {
    const int link = to_[peer] = NewSocket();
    if (!AtName(connect, link, name_ + std::to_string(peer))) return false;
    if (!Move(link, POLLOUT, &rank, sizeof(rank))) return false;
  }
  // As with NCCL's large messages, nothing is sent until the peer is receiving.
  uint64_t expected = 0;
  if (!Move(to_[peer], POLLIN, &expected, sizeof(expected))) return false;
  Enforce(expected == bytes, "a message was received with another size than it was sent with");
  return Move(to_[peer], POLLOUT, const_cast<std::byte*>(data), bytes);
}

bool Exchange::Receive(int peer, std::byte* data, uint64_t bytes) {
  for (int rank = 0; !from_.contains(peer);) {
    if (!Await(listener_, POLLIN)) return false;
    const int link = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
    if (!Move(link, POLLIN, &rank, sizeof(rank))) return false;
    from_[rank] = link;
  }
  return Move(from_[peer], POLLOUT, &bytes, sizeof(bytes)) &&
         Move(from_[peer], POLLIN, data, bytes);
}

std::optional<std::vector<std::byte>> Exchange::Run(const NcclCall& call, const std::byte* input) {
  const bool gathers = call.kind == NcclCall::Kind::kAllgather;
  std::vector<std::byte> term(input, input + call.input_bytes);
  NcclCall theirs = call;
  if (rank_ != 0) {
    std::vector<std::byte> result(call.input_bytes * (gathers ? size_ : 1));
    const bool moved = Move(links_[0], POLLOUT, &theirs, sizeof(theirs)) &&
                       Move(links_[0], POLLOUT, term.data(), term.size()) &&
                       Move(links_[0], POLLIN, result.data(), result.size());
    return moved ? std::optional(std::move(result)) : std::nullopt;
  }
  std::vector<std::byte> result = term;
  for (int rank = 1; rank < size_; ++rank) {
    if (!Move(links_[rank - 1], POLLIN, &theirs, sizeof(theirs))) return std::nullopt;
    if (theirs != call) return std::nullopt;
    if (!Move(links_[rank - 1], POLLIN, term.data(), term.size())) return std::nullopt;
    if (gathers) {
      result.insert(result.end(), term.begin(), term.end());
    } else if (call.kind != NcclCall::Kind::kBroadcast) {
      AddTerm(result, term, call);
    } else if (rank == call.root) {
      result = term;
    }
  }
  for (const int link : links_) {
    if (!Move(link, POLLOUT, result.data(), result.size())) return std::nullopt;
  }
  return result;
}

void Exchange::HangUp() {
  for (const int link : links_) shutdown(link, SHUT_WR);
}

void Exchange::Close(bool wait) {
  close(listener_);
  for (const auto* links : {&to_, &from_}) {
    for (const auto& [peer, link] : *links) close(link);
  }
  for (const int link : links_) {
    std::array<char, 4096> ignored{};
    while (wait && read(link, ignored.data(), ignored.size()) > 0) continue;
    close(link);
  }
}

bool Exchange::Await(int socket, short event) const {
  pollfd polled = {socket, event, 0};
  while (!aborted_ && poll(&polled, 1, 2) <= 0) continue;
  return !aborted_;
}

bool Exchange::Move(int socket, short direction, void* data, size_t bytes) const {
  for (auto* at = static_cast<char*>(data); bytes > 0;) {
    if (!Await(socket, direction)) return false;
    const ssize_t moved = direction == POLLIN
                              ? recv(socket, at, bytes, MSG_DONTWAIT)
                              : send(socket, at, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (moved <= 0) return false;
    at += moved;
    bytes -= moved;
  }
  return true;
}

}  // namespace lightship::stand_in
