kvcache_add_module(kvcache_quant
  SOURCES
    src/dense/dense.cc
    src/dense/planes.cc
    src/dense/tiles.cc
    src/matmul/matmul.cc
    src/metrics.cc
    src/options.cc
    src/rows/check.cc
    src/rows/cpu.cc
    src/rows/plan.cc
  CUDA_SOURCES
    src/dense/tiles.cu
    src/matmul/matmul.cu)
kvcache_add_row_kernels(kvcache_quant dense/locator.h DenseLocator IndexedLocator)
target_link_libraries(kvcache_quant PUBLIC kvcache_base)

# The internal interface for modules that bring a locator of their own: rows/, and the dense locator
# with its checks. scripts/check_structure.py keeps them to those headers.
add_library(kvcache_rows INTERFACE)
target_include_directories(kvcache_rows INTERFACE src)
target_link_libraries(kvcache_rows INTERFACE kvcache_quant)
