lightship_library(lightship_base
  SOURCES compute_timer.cc invariant.cc log.cc log_queue.cc random.cc resources.cc text.cc
          variables.cc wait_hook.cc
  DEPS absl::core_headers absl::status absl::statusor absl::strings absl::str_format absl::time
       absl::span spdlog::spdlog Threads::Threads)
