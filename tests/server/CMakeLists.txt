lightship_test(store_test LABEL unit
  SOURCES file_store_test.cc store_test.cc
  DEPS lightship_store lightship_test_support)

lightship_test(lighthouse_server_test LABEL in-process
  SOURCES lifecycle_test.cc raw_client.cc streams_test.cc
  DEPS lightship_lighthouse lightship_test_support)

lightship_test(lighthouse_command_test LABEL process
  SOURCES lighthouse_command_test.cc raw_client.cc
  DEPS lightship_grpc lightship_test_support)
target_compile_definitions(lighthouse_command_test PRIVATE
  LIGHTSHIP_BINARY="$<TARGET_FILE:lightship_cli>")
add_dependencies(lighthouse_command_test lightship_cli)
