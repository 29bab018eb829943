# An object library, since a linker would drop tests that nothing refers to.
add_library(store_suite OBJECT store_suite.cc)
target_link_libraries(store_suite PUBLIC lightship_store lightship_test_support)
target_compile_options(store_suite PRIVATE -O0)
lightship_defaults(store_suite)

lightship_test(store_test LABEL unit
  SOURCES file_store_test.cc store_test.cc sweeper_test.cc
  DEPS store_suite)

lightship_test(large_job_test LABEL unit
  SOURCES large_job_test.cc puppet_job.cc
  DEPS lightship_store lightship_test_support)

# The clients run in the test's process, so the sanitizers see them.
lightship_test(remote_store_test LABEL in-process ONE_PROCESS TIMEOUT 400
  SOURCES etcd_store_test.cc kubernetes_store_test.cc puppet_job.cc slow_store_test.cc
  DEPS store_suite lightship_lighthouse lightship_test_servers OpenSSL::SSL)

lightship_test(lighthouse_server_test LABEL in-process
  SOURCES lifecycle_test.cc raw_client.cc streams_test.cc
  DEPS lightship_lighthouse lightship_test_support)

lightship_test(health_test LABEL in-process
  SOURCES health_test.cc reflection_test.cc
  DEPS lightship_test_probe lightship_health lightship_lighthouse lightship_sidecar)

lightship_test(lighthouse_command_test LABEL process
  SOURCES lighthouse_command_test.cc raw_client.cc
  DEPS lightship_grpc lightship_test_support)
target_compile_definitions(lighthouse_command_test PRIVATE
  LIGHTSHIP_BINARY="$<TARGET_FILE:lightship_cli>")
add_dependencies(lighthouse_command_test lightship_cli)
