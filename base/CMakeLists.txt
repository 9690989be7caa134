# Statuses and their messages. The command and the allocator's tests each link their own copy.
kvcache_add_module(kvcache_errors SOURCES src/errors.cc)
target_include_directories(kvcache_errors PUBLIC src)
target_link_libraries(kvcache_errors
  PUBLIC absl::status absl::statusor absl::strings absl::str_format PRIVATE kvcache_spdlog)

kvcache_add_module(kvcache_base
  SOURCES
    src/cuda/event.cc
    src/fault_record.cc
    src/memory.cc
    src/operands.cc
    src/tensor.cc
    src/tensor_checks.cc)
target_link_libraries(kvcache_base PUBLIC kvcache_errors)

if(KVCACHE_HAS_CUDA)
  target_sources(kvcache_base PRIVATE src/cuda/runtime.cc)
  target_link_libraries(kvcache_base PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(kvcache_base PRIVATE src/cuda/no_runtime.cc)
endif()
