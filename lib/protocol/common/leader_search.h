#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "lib/base/clock.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// How a rank or a sidecar finds the leader among its configured addresses. The driver keeps one
// stream open, asks this class where each should go, and shows it what passes on the stream.
//
// The addresses are tried in order, with a short back-off. After a stream that was served, the
// search starts again from the first. If the leader warns that its lease has lapsed, every address
// is probed for a later leader, because one that is cut off from the store cannot find that out.
class LeaderSearch {
 public:
  // Where to open a stream.
  struct Target {
    std::string redirect;  // An address that a lighthouse gave, or empty.
    size_t address = 0;    // Otherwise, the index of a configured address.
  };

  // A question to send to a configured address, on a stream of its own.
  struct Probe {
    size_t address = 0;
    v1::Hello question;
  };

  // A probe that has had no answer for this long counts as answered with no address.
  static constexpr std::chrono::seconds kProbeTimeout{1};

  // `addresses` is how many are configured, at least one.
  explicit LeaderSearch(size_t addresses) : addresses_(addresses) {}

  // Begins the next stream.
  Target Open();

  void OnSend(const v1::RankMessage& message);
  // Returns the first probe of a search for a later leader, if the response calls for one.
  std::optional<Probe> OnResponse(const v1::SessionResponse& response);

  // Takes the address in a probe's answer, which is empty if there was none, and returns the next
  // probe. If superseded() is true afterwards, end the stream.
  std::optional<Probe> OnProbeAnswer(const std::string& leader);
  bool superseded() const { return stream_.superseded; }

  // The rank or the relay has hung up. The arguments are those of its effects.
  void OnHangUp(const std::string& redirect, bool silent);

  // The stream is over, and its probes are to be given up. Returns how long to wait before Open.
  Duration OnEnded();

  // The stream has brought some response.
  bool answered() const { return stream_.responses > 0; }
  // A Hello that the stream has yet to answer, or null once any has been welcomed.
  const v1::Hello* unanswered_hello() const;

 private:
  struct Stream {
    bool redirected = false;
    uint64_t responses = 0;
    // By channel. They are kept until one is welcomed, which then serves as the probes' question.
    std::map<uint64_t, v1::Hello> unanswered;
    std::optional<v1::Hello> question;
    std::optional<size_t> probing;  // The address that is being probed.
    bool superseded = false;
  };

  void NoteAnswer(const v1::Delivery& delivery);
  std::optional<Probe> StartProbe(size_t address);
  // A lighthouse that only turns a client away sends one response.
  bool served() const { return stream_.responses > 1; }

  size_t addresses_;
  size_t next_address_ = 0;
  Duration back_off_{};
  std::string redirect_;
  bool silent_ = false;
  Stream stream_;
};

}  // namespace lightship::protocol
