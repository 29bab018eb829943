lightship_test(thread_cases_test LABEL in-process
  SOURCES healing_test.cc links_test.cc membership_test.cc timeouts_test.cc work_test.cc
  DEPS lightship_test_job)

lightship_test(process_cases_test LABEL process TIMEOUT 300
  SOURCES addresses_test.cc churn_test.cc patience_test.cc restarts_test.cc signals_test.cc
  DEPS lightship_test_job)

# A program of its own, because it moves into other namespaces.
lightship_test(namespace_cases_test LABEL process
  SOURCES disk_test.cc names_test.cc
  DEPS lightship_test_job)
