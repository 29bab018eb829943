find_package(nlohmann_json CONFIG REQUIRED)

lightship_test(deploy_test LABEL process ONE_PROCESS TIMEOUT 600
  SOURCES cluster_fixture.cc etcd_test.cc handover.cc helm_test.cc kubernetes_test.cc node.cc
  DEPS lightship_test_job lightship_test_probe lightship_test_servers nlohmann_json::nlohmann_json)
target_compile_definitions(deploy_test PRIVATE
  LIGHTSHIP_BINARY="$<TARGET_FILE:lightship_cli>"
  LIGHTSHIP_BIN_FOLDER="$<TARGET_FILE_DIR:lightship_cli>"
  LIGHTSHIP_SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
# It checks a time limit on failover, so it runs alone.
set_tests_properties(deploy_test PROPERTIES RUN_SERIAL TRUE)

add_test(NAME slurm_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/slurm_test
  $<TARGET_FILE_DIR:lightship_cli> ${PROJECT_SOURCE_DIR}/deploy/slurm/train.sbatch)
add_test(NAME systemd_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/systemd_test
  $<TARGET_FILE:lightship_cli> ${PROJECT_SOURCE_DIR}/deploy/systemd)
set_tests_properties(slurm_test systemd_test PROPERTIES
  LABELS process TIMEOUT 120 SKIP_RETURN_CODE 77)
