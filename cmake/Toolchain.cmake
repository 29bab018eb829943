# Language level, output folders, sanitizers, and the faster tools where they are installed.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(LIGHTSHIP_CCACHE ccache)
if(LIGHTSHIP_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${LIGHTSHIP_CCACHE})
endif()

# Keeps the checkout's path out of messages, so that checkouts share ccache's results too.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold LIGHTSHIP_HAVE_MOLD)
if(LIGHTSHIP_HAVE_MOLD)
  add_link_options(-fuse-ld=mold)
endif()

if(LIGHTSHIP_SANITIZE)
  add_compile_options(-fsanitize=${LIGHTSHIP_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${LIGHTSHIP_SANITIZE})
endif()
