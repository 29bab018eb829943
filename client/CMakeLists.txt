add_subdirectory(src/state)

lightship_library(lightship_client_core
  SOURCES src/config.cc src/epoch_groups.cc src/manager.cc src/sigterm.cc src/trainer.cc
          src/trainer_groups.cc src/trainer_steps.cc
          src/gradients/buckets.cc src/gradients/gradient_sync.cc src/gradients/layout_check.cc
          src/gradients/norm.cc
  DEPS lightship_collective lightship_protocol lightship_state lightship_uplink)
target_include_directories(lightship_client_core PUBLIC include)

include(package.cmake)
