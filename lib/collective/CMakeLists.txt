lightship_library(lightship_collective
  SOURCES collective.cc continuation_queue.cc kernels.cc kernels/avx2.cc kernels/portable.cc
          quantization.cc kernels/blocks_avx2.cc kernels/blocks_portable.cc
          process_group.cc promise.cc tensor.cc work.cc work_state.cc
          gloo/algorithms.cc gloo/context.cc gloo/frame.cc gloo/quantized_allreduce.cc
          gloo/transport.cc
          backend.cc gpu_call.cc gpu_runner.cc memory.cc
          cuda/api.cc cuda/gpu.cc cuda/hash.cc cuda/room.cc cuda/stream.cc
          nccl/agreement.cc nccl/algorithms.cc nccl/call_thread.cc nccl/communicator.cc
          nccl/group.cc nccl/pair.cc nccl/watchdog.cc
  DEPS lightship_base lightship_net gloo PkgConfig::xxhash ${CMAKE_DL_LIBS})
target_include_directories(lightship_collective PUBLIC include PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# Fusing a multiplication with an addition would round differently from one processor to another.
set_source_files_properties(kernels/blocks_avx2.cc kernels/blocks_portable.cc
  PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# The GPU kernels, as text for the driver to compile.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cuda/kernels.ptx)
file(READ cuda/kernels.ptx LIGHTSHIP_PTX)
configure_file(cuda/kernels_ptx.h.in kernels_ptx.h @ONLY)
