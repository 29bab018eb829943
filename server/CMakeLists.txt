find_package(CLI11 CONFIG REQUIRED)

add_subdirectory(store)

lightship_library(lightship_lighthouse
  SOURCES lighthouse/event_log.cc lighthouse/event_loop.cc lighthouse/listener.cc
          lighthouse/outbox.cc lighthouse/rpc_server.cc lighthouse/server.cc
          lighthouse/session_table.cc lighthouse/store_pool.cc lighthouse/stream_service.cc
  DEPS lightship_grpc lightship_store)

add_subdirectory(health)
add_subdirectory(launcher)

lightship_binary(lightship_cli
  SOURCES cli/health_flag.cc cli/lighthouse_command.cc cli/main.cc cli/run_command.cc
  DEPS lightship_health lightship_launcher lightship_lighthouse CLI11::CLI11)
set_target_properties(lightship_cli PROPERTIES OUTPUT_NAME lightship)
# Parsing flags needs no speed, and optimising CLI11 is slow.
set_source_files_properties(cli/main.cc PROPERTIES
  COMPILE_OPTIONS -O0
  COMPILE_DEFINITIONS LIGHTSHIP_VERSION="${PROJECT_VERSION}")
