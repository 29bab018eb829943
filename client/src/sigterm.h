#pragma once

namespace lightship::client {

// While one exists, SIGTERM is noted and does not end the process. A program that handles or
// ignores the signal itself is left alone. Thread-safe.
class SigtermWatch {
 public:
  SigtermWatch();
  SigtermWatch(const SigtermWatch&) = delete;
  SigtermWatch& operator=(const SigtermWatch&) = delete;
  ~SigtermWatch();

  // Whether a SIGTERM has arrived since this object was made.
  bool signalled() const;

 private:
  unsigned seen_;
};

}  // namespace lightship::client
