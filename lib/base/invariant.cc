#include "lib/base/invariant.h"

#include <cstdio>
#include <cstdlib>

namespace lightship::base {

void InvariantFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "lightship: internal error, please report it: %s:%d: %s\n", file, line,
               condition);
  std::abort();
}

}  // namespace lightship::base
