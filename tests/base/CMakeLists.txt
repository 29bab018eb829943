lightship_test(base_test LABEL unit
  SOURCES base_test.cc compute_timer_test.cc mutex_test.cc
  DEPS lightship_base)
