#pragma once

#include <memory>

#include "server/store/store.h"

namespace lightship::server {

std::shared_ptr<Store> NewMemoryStore();

}  // namespace lightship::server
