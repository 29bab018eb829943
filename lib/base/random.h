#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace lightship::base {

// Bytes from the kernel's generator, fit for secrets.
std::string RandomBytes(size_t count);

// A random identifier. Never zero, which means "none" on the wire.
uint64_t RandomId();

}  // namespace lightship::base
