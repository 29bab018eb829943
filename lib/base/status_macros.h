#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define RETURN_IF_ERROR(expression)                               \
  do {                                                            \
    if (absl::Status status_of = (expression); !status_of.ok()) { \
      return status_of;                                           \
    }                                                             \
  } while (false)

#define LIGHTSHIP_JOIN_TOKENS(a, b) a##b
#define LIGHTSHIP_LOCAL(line) LIGHTSHIP_JOIN_TOKENS(status_or_, line)

// Expands to several statements, so it needs braces under `if`.
#define ASSIGN_OR_RETURN(target, expression)                                      \
  auto LIGHTSHIP_LOCAL(__LINE__) = (expression);                                  \
  if (!LIGHTSHIP_LOCAL(__LINE__).ok()) return LIGHTSHIP_LOCAL(__LINE__).status(); \
  target = *std::move(LIGHTSHIP_LOCAL(__LINE__))
