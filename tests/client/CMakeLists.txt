lightship_test(client_test LABEL in-process
  SOURCES collectives_test.cc encrypt_test.cc kept_groups_test.cc large_replica_test.cc
          last_state_test.cc misuse_test.cc options_test.cc steps_test.cc
  DEPS lightship_sidecar lightship_test_job)

# A program of its own, because it replaces operator new and redirects standard error.
lightship_test(shortage_test LABEL in-process SOURCES shortage_test.cc DEPS lightship_test_job)
