lightship_test(launcher_test LABEL unit
  SOURCES agent_rules_test.cc output_test.cc placement_test.cc supervisor_test.cc
  DEPS lightship_launcher_core)

lightship_binary(tiny_trainer SOURCES tiny_trainer.cc DEPS lightship::client)

lightship_test(run_test LABEL process
  SOURCES agent_test.cc run_test.cc training_test.cc ../chaos/network.cc
  DEPS lightship_launcher_core lightship_test_job lightship_test_servers)
target_compile_definitions(run_test PRIVATE
  LIGHTSHIP_BINARY="$<TARGET_FILE:lightship_cli>" TINY_TRAINER="$<TARGET_FILE:tiny_trainer>")
add_dependencies(run_test lightship_cli tiny_trainer)
if(TARGET fashion_mnist)
  target_compile_definitions(run_test PRIVATE FASHION_MNIST="$<TARGET_FILE:fashion_mnist>")
  add_dependencies(run_test fashion_mnist)
endif()
