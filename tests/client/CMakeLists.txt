lightship_test(client_test LABEL in-process
  SOURCES collectives_test.cc misuse_test.cc options_test.cc steps_test.cc
  DEPS lightship_test_job)
