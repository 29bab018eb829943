#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// How a rank or a sidecar finds the leader. The driver keeps one stream open, asks this class where
// each may go, and shows it what passes on the stream.
//
// The candidates are the configured addresses and the standbys that the latest leader has named.
// Each in turn is the first choice, with a short back-off. After a stream that was served, the
// search starts again from the first. If the leader warns that its lease has lapsed, every address
// is probed for a later leader, because one that is cut off from the store cannot find that out.
class LeaderSearch {
 public:
  // Where to open a stream.
  struct Target {
    std::string given;   // An address that a lighthouse gave, or empty.
    size_t address = 0;  // Otherwise, the index of a configured address.
  };

  // A question to send on a stream of its own.
  struct Probe {
    Target target;
    v1::Hello question;
  };

  // A probe that has had no answer for this long counts as answered with no address.
  static constexpr std::chrono::seconds kProbeTimeout{1};

  // `addresses` is how many are configured, at least one.
  explicit LeaderSearch(size_t addresses) : addresses_(addresses) {}

  // Begins the next stream. Returns every candidate, best first. The driver may try them side by
  // side, but must open the stream to only one.
  std::vector<Target> Open();

  // How soon to try a silent address again. It may lead to another lighthouse each time.
  Duration retry_gap() const { return retry_gap_; }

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

  const std::vector<std::string>& standbys() const { return standbys_; }
  // A leader has welcomed a rank on the stream, and the two have gone on talking.
  bool settled() const { return served() && stream_.question.has_value(); }
  // A Hello that the stream has yet to answer, or null once any has been welcomed.
  const v1::Hello* unanswered_hello() const;

 private:
  struct Stream {
    bool redirected = false;
    uint64_t responses = 0;
    // By channel. They are kept until one is welcomed, which then serves as the probes' question.
    std::map<uint64_t, v1::Hello> unanswered;
    std::optional<v1::Hello> question;
    std::optional<size_t> probing;  // How many candidates were probed before this one.
    bool superseded = false;
  };

  void NoteAnswer(const v1::Delivery& delivery);
  std::optional<Probe> StartProbe(size_t index);
  // A lighthouse that only turns a client away sends one response.
  bool served() const { return stream_.responses > 1; }
  void NoteLighthouses(const v1::SessionResponse& response);
  size_t candidates() const { return addresses_ + standbys_.size(); }
  Target Candidate(size_t index) const;

  size_t addresses_;
  std::vector<std::string> standbys_;
  // A client that is in no quorum yet has no deadline to meet.
  Duration retry_gap_ = std::chrono::milliseconds(500);
  size_t next_address_ = 0;
  Duration back_off_{};
  std::string redirect_;
  bool silent_ = false;
  Stream stream_;
};

}  // namespace lightship::protocol
