find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

add_subdirectory(store)

lightship_library(lightship_rpc
  SOURCES rpc/event_loop.cc rpc/frontend.cc rpc/library_logs.cc rpc/listener.cc rpc/outbox.cc
          rpc/request_reader.cc rpc/rpc_server.cc rpc/server_tls.cc rpc/session_table.cc
          rpc/stream_service.cc
  DEPS lightship_grpc lightship_net lightship_protocol absl::synchronization
       $<TARGET_NAME_IF_EXISTS:absl::log_initialize> $<TARGET_NAME_IF_EXISTS:absl::log_sink_registry>)

lightship_library(lightship_lighthouse
  SOURCES lighthouse/access.cc lighthouse/event_log.cc lighthouse/operator_service.cc
          lighthouse/server.cc lighthouse/store_pool.cc
  DEPS lightship_dashboard lightship_health lightship_monitor lightship_rpc lightship_store
       nlohmann_json::nlohmann_json)

lightship_library(lightship_sidecar SOURCES sidecar/server.cc DEPS lightship_rpc lightship_uplink)

add_subdirectory(dashboard)
add_subdirectory(health)
add_subdirectory(launcher)
add_subdirectory(monitor)

lightship_library(lightship_status_text
  SOURCES cli/status_text.cc
  DEPS lightship_monitor lightship_protocol)

lightship_binary(lightship_cli
  SOURCES cli/agent_client.cc cli/daemon.cc cli/default_store.cc cli/health_flag.cc
          cli/lighthouse_command.cc cli/main.cc
          cli/operator_client.cc cli/read_command.cc cli/remove_command.cc cli/run_command.cc
          cli/sidecar_command.cc cli/sidecar_metrics.cc cli/token_command.cc
  DEPS lightship_health lightship_launcher lightship_lighthouse lightship_sidecar
       lightship_status_text CLI11::CLI11)
set_target_properties(lightship_cli PROPERTIES OUTPUT_NAME lightship)
# Optimising CLI11 is slow. With -O0, this file's copies of inline functions would be linked for all.
set_source_files_properties(cli/main.cc PROPERTIES
  COMPILE_OPTIONS -O1
  COMPILE_DEFINITIONS LIGHTSHIP_VERSION="${PROJECT_VERSION}")
