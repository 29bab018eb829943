#pragma once

// The whole public API. Start with Manager.
// IWYU pragma: begin_exports
#include "lightship/gradient_sync.h"
#include "lightship/manager.h"
#include "lightship/norm.h"
#include "lightship/options.h"
#include "lightship/process_group.h"
#include "lightship/state.h"
#include "lightship/tensor.h"
#include "lightship/work.h"
// IWYU pragma: end_exports
