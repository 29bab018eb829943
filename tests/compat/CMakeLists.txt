# docs/compatibility.md describes these. upgrade.py is left to scripts/acceptance.
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file IN LISTS files)
  add_test(NAME compat/${file}
    COMMAND ${LIGHTSHIP_PYTHON} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/${file}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(compat/${file} PROPERTIES
    LABELS python TIMEOUT 900
    ENVIRONMENT "COMPAT_BUILD=${PROJECT_BINARY_DIR};CXX=${CMAKE_CXX_COMPILER}")
endforeach()
