lightship_test(monitor_test LABEL unit
  SOURCES dashboard_json_test.cc heal_progress_test.cc monitor_test.cc
  DEPS lightship_dashboard lightship_monitor lightship_protocol lightship_status_text)

if(NOT LIGHTSHIP_PYTHON)
  return()
endif()
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file IN LISTS files)
  add_test(NAME monitoring/${file}
    COMMAND ${LIGHTSHIP_PYTHON} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/${file}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(monitoring/${file} PROPERTIES
    LABELS python TIMEOUT 900 ENVIRONMENT LIGHTSHIP_TEST_BINARY=$<TARGET_FILE:lightship_cli>)
endforeach()
