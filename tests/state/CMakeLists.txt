lightship_test(state_test LABEL unit
  SOURCES manifest_test.cc registry_test.cc transfer_test.cc
  DEPS lightship_state lightship_test_support)
