# One test for each file, so that CTest runs them side by side. Those in torch/ share their
# imports, which take longer than many of the files.
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file IN LISTS files ITEMS torch)
  add_test(NAME python/${file}
    COMMAND ${LIGHTSHIP_PYTHON} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/${file}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(python/${file} PROPERTIES
    LABELS python TIMEOUT 1800 ENVIRONMENT
    "LIGHTSHIP_TEST_BINARY=$<TARGET_FILE:lightship_cli>;TEST_STAND_IN=$<TARGET_FILE_DIR:stand_in_nccl>")
endforeach()
