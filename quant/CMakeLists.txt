kvcache_add_module(kvcache_quant
  SOURCES
    src/dense/dense.cc
    src/dense/planes.cc
    src/dense/tiles.cc
    src/fault_record.cc
    src/matmul/matmul.cc
    src/memory.cc
    src/metrics.cc
    src/options.cc
    src/rows/check.cc
    src/rows/cpu.cc
    src/rows/plan.cc
    src/tensor.cc
  CUDA_SOURCES
    src/dense/dequantize.cu
    src/dense/quantize.cu
    src/dense/tiles.cu
    src/matmul/matmul.cu)

if(KVCACHE_HAS_CUDA)
  target_sources(kvcache_quant PRIVATE src/cuda/runtime.cc)
  target_link_libraries(kvcache_quant PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(kvcache_quant PRIVATE src/cuda/no_runtime.cc)
endif()
