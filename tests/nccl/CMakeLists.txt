# The stand-in for CUDA and NCCL, under their own libraries' names.
add_library(stand_in_cuda SHARED stand_in/device.cc stand_in/driver.cc)
add_library(stand_in_nccl SHARED stand_in/exchange.cc stand_in/nccl.cc)
set_target_properties(stand_in_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(stand_in_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_link_libraries(stand_in_nccl PRIVATE stand_in_cuda)
foreach(library stand_in_cuda stand_in_nccl)
  lightship_defaults(${library})
  target_include_directories(${library} PRIVATE ${PROJECT_SOURCE_DIR}/lib/collective/include)
  target_compile_options(${library} PRIVATE -O1)
  target_link_libraries(${library} PRIVATE absl::core_headers Threads::Threads)
endforeach()

# Runs on the stand-in, or with TEST_ON_GPU=1 on a real GPU.
lightship_test(nccl_test LABEL nccl
  SOURCES conformance_test.cc cost_test.cc fault_test.cc gpu.cc heal_test.cc memory_test.cc ranks.cc
          stand_in_test.cc training_test.cc
  DEPS lightship_test_job PkgConfig::xxhash)
add_dependencies(nccl_test stand_in_nccl)
target_compile_definitions(nccl_test PRIVATE STAND_IN_FOLDER="$<TARGET_FILE_DIR:stand_in_nccl>")

# Against whatever is installed: the libraries, their headers, and ptxas.
lightship_test(nccl_library_test LABEL nccl SOURCES library_test.cc DEPS lightship_client_core)
set(cuda_hints $ENV{CUDA_HOME} /usr/local/cuda)
find_path(LIGHTSHIP_CUDA_HEADERS cuda.h HINTS ${cuda_hints} PATH_SUFFIXES include)
find_path(LIGHTSHIP_NCCL_HEADERS nccl.h HINTS ${cuda_hints} PATH_SUFFIXES include)
if(LIGHTSHIP_CUDA_HEADERS AND LIGHTSHIP_NCCL_HEADERS)
  lightship_test_library(nccl_abi_check SOURCES abi_check.cc)
  target_include_directories(nccl_abi_check SYSTEM PRIVATE
    ${LIGHTSHIP_CUDA_HEADERS} ${LIGHTSHIP_NCCL_HEADERS})
  add_dependencies(nccl_library_test nccl_abi_check)
endif()
find_file(LIGHTSHIP_CUDA_STUB libcuda.so HINTS ${cuda_hints} PATH_SUFFIXES lib64/stubs NO_DEFAULT_PATH)
add_dependencies(nccl_library_test stand_in_nccl)
target_compile_definitions(nccl_library_test PRIVATE CUDA_STUB="${LIGHTSHIP_CUDA_STUB}"
  STAND_IN_NCCL="$<TARGET_FILE:stand_in_nccl>")

add_test(NAME nccl/ptx COMMAND ${PROJECT_SOURCE_DIR}/scripts/ptx --check)
set_tests_properties(nccl/ptx PROPERTIES LABELS nccl)
# This one downloads NVIDIA's wheels.
add_test(NAME nccl/oldest-and-newest COMMAND ${PROJECT_SOURCE_DIR}/scripts/check-cuda)
set_tests_properties(nccl/oldest-and-newest PROPERTIES LABELS nccl TIMEOUT 900)
