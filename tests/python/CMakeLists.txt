function(python_test name)
  add_test(NAME python/${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(python/${name} PROPERTIES
    LABELS python TIMEOUT 1800 ENVIRONMENT
    "LIGHTSHIP_TEST_BINARY=$<TARGET_FILE:lightship_cli>;TEST_STAND_IN=$<TARGET_FILE_DIR:stand_in_nccl>")
endfunction()

# One test for each file, so that CTest runs them side by side. Those in torch/ share their
# imports, which take longer than many of the files.
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file IN LISTS files ITEMS torch)
  python_test(${file} ${LIGHTSHIP_PYTHON} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/${file})
endforeach()
# It takes minutes, so it starts first, and the other tests run beside it.
set_tests_properties(python/torch PROPERTIES COST 1000)

# scripts/test makes the environment with the oldest PyTorch, and names it in this variable.
python_test(torch-oldest sh -c [[
  test -n "$TEST_OLDEST_PYTORCH" || exit 77
  exec "$TEST_OLDEST_PYTORCH/bin/python" -m pytest -q -m core tests/python/torch]])
set_tests_properties(python/torch-oldest PROPERTIES SKIP_RETURN_CODE 77)
