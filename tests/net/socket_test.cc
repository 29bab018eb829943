#include "lib/net/socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <future>
#include <random>
#include <string>

#include "lib/net/wire.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::net {
namespace {

using test::Fails;

class Socket : public testing::Test {
 protected:
  Socket() {
    std::array<int, 2> fds = {};
    test::RequireCall("socketpair",
                      socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds.data()));
    near_ = Descriptor(fds[0]);
    far_ = Descriptor(fds[1]);
  }

  Descriptor near_;
  Descriptor far_;
  Cancellation cancellation_;
  std::string large_ = std::string(4 << 20, '\0');  // More than the socket holds.
};

TEST_F(Socket, ADescriptorIsClosedByItsLastOwner) {
  const int moved = near_.get();
  const int replaced = far_.get();
  far_ = std::move(near_);
  EXPECT_EQ(fcntl(replaced, F_GETFD), -1);
  EXPECT_NE(fcntl(moved, F_GETFD), -1);
  far_ = {};
  EXPECT_EQ(fcntl(moved, F_GETFD), -1);
}

TEST_F(Socket, MovesMoreThanItHolds) {
  std::minstd_rand random(1);
  for (char& byte : large_) byte = static_cast<char>(random());
  auto sent = std::async(std::launch::async,
                         [&] { return SendAll(near_, BytesOf(large_), cancellation_); });
  std::string got(large_.size(), '\0');
  EXPECT_OK(ReceiveAll(far_, WritableBytesOf(got), cancellation_));
  EXPECT_OK(sent.get());
  EXPECT_TRUE(got == large_);
}

TEST_F(Socket, AClosedPeerIsAnErrorAndNoSignal) {
  far_ = {};
  EXPECT_THAT(SendAll(near_, BytesOf("x"), cancellation_),
              Fails(absl::StatusCode::kUnavailable, "cannot send"));
  EXPECT_THAT(ReceiveAll(near_, WritableBytesOf(large_), cancellation_),
              Fails(absl::StatusCode::kUnavailable, "closed the connection"));
}

TEST_F(Socket, DeadlinesEndBothWaits) {
  const Time deadline = Clock::now() + std::chrono::milliseconds(20);
  EXPECT_TRUE(IsDeadlineExceeded(SendAll(near_, BytesOf(large_), cancellation_, deadline)));
  EXPECT_GE(Clock::now(), deadline);
  EXPECT_TRUE(
      IsDeadlineExceeded(ReceiveAll(near_, WritableBytesOf(large_), cancellation_, deadline)));
}

TEST_F(Socket, TheFirstCancellationEndsAWait) {
  auto sent = std::async(std::launch::async,
                         [&] { return SendAll(near_, BytesOf(large_), cancellation_); });
  EXPECT_OK(WaitFor(far_, POLLIN, cancellation_));
  EXPECT_OK(cancellation_.status());
  cancellation_.Cancel(absl::AbortedError("first"));
  cancellation_.Cancel(absl::AbortedError("second"));
  EXPECT_EQ(sent.get(), absl::AbortedError("first"));
}

}  // namespace
}  // namespace lightship::net
