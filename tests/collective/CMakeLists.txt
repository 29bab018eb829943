lightship_test(collective_test LABEL unit
  SOURCES collective_test.cc gloo_fault_test.cc gloo_result_test.cc kernels_test.cc
          quantization_test.cc quantized_allreduce_test.cc work_test.cc
  DEPS lightship_collective)
