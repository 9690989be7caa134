# The target `architectures` compiles, and never links, just enough for other cards to cover each path
# that depends on the card. With sm_90a built whole, these are left:
#
#   sm_80    no FP8 conversions, PDL, clusters, bulk copies or wgmma
#   sm_100f  E2M1 conversions
#
# sm_89, sm_120f and the PTX of sm_90 only combine those paths in other ways.
if(NOT KVCACHE_HAS_CUDA)
  return()
endif()
add_custom_target(architectures)

function(kvcache_cover architecture)
  set(target cover_${architecture})
  add_library(${target} OBJECT EXCLUDE_FROM_ALL)
  kvcache_add_kernels(${target} ${ARGN})
  kvcache_configure(${target})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES ${architecture}-real)
  foreach(folder base/include base/src quant/include quant/src kvcache/include kvcache/src)
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/${folder})
  endforeach()
  add_dependencies(architectures ${target})
endfunction()

kvcache_cover(80 attend_kernels.cu row_kernels.cu ${PROJECT_SOURCE_DIR}/quant/src/matmul/matmul.cu
              ${PROJECT_SOURCE_DIR}/kvcache/src/attention/indexer/tuned_scores.cu
              ${PROJECT_SOURCE_DIR}/kvcache/src/attention/latent/attend.cu
              ${PROJECT_SOURCE_DIR}/kvcache/src/compress/compress.cu)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
  kvcache_cover(100f row_kernels.cu)
endif()
