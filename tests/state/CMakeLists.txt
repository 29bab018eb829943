lightship_test(state_test LABEL unit
  SOURCES chunk_heal_test.cc manifest_test.cc registry_test.cc room_test.cc stream_test.cc
          sweep_test.cc
  DEPS lightship_state lightship_test_support)
