lightship_library(lightship_collective
  SOURCES collective.cc continuation_queue.cc kernels.cc kernels/avx2.cc kernels/portable.cc
          process_group.cc tensor.cc thread.cc work.cc
          gloo/algorithms.cc gloo/backend.cc gloo/context.cc gloo/frame.cc gloo/transport.cc
  DEPS lightship_base lightship_net gloo)
target_include_directories(lightship_collective PUBLIC include)
