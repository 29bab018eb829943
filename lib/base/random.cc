#include "lib/base/random.h"

#include <sys/random.h>

#include <cerrno>
#include <cstring>

#include "lib/base/invariant.h"

namespace lightship::base {

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  for (size_t filled = 0; filled < count;) {
    const ssize_t got = getrandom(bytes.data() + filled, count - filled, 0);
    INVARIANT(got > 0 || errno == EINTR);
    if (got > 0) filled += got;
  }
  return bytes;
}

uint64_t RandomId() {
  uint64_t id = 0;
  while (id == 0) std::memcpy(&id, RandomBytes(sizeof id).data(), sizeof id);
  return id;
}

}  // namespace lightship::base
