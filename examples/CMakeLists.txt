# kvcache_add_example(FILE OUTPUT) builds an example, and tests that it prints OUTPUT.
function(kvcache_add_example source expected)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  kvcache_configure(${name})
  target_link_libraries(${name} PRIVATE kvcache::kvcache)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  kvcache_add_output_test("example ${name}" 0 "${expected}" $<TARGET_FILE:${name}>)
endfunction()

kvcache_add_example(quickstart.cc "^OK, cosine 1\n")
kvcache_add_example(c_example.c "^8448 bytes a page, cosine 1.000\n")
kvcache_add_example(attention.c "^The last output is 1.000\n")
foreach(example c_example attention)
  target_compile_options(${example} PRIVATE -pedantic-errors)
endforeach()
kvcache_add_example(server_loop.cc "^[0-9]+ steps, [1-9][0-9]* tokens hit, [1-9][0-9]* preemptions\n")
kvcache_add_example(v4_scheduler.cc "^6 requests on .*: [1-9][0-9]* tokens hit, .* [1-9][0-9]* preemptions, the same bytes, and the same attention for [1-9][0-9]* tokens\n")
if(KVCACHE_HAS_CUDA)
  target_link_libraries(v4_scheduler PRIVATE CUDA::cudart_static)
endif()

# Each C header is C11 by itself.
file(GLOB c_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kvcache/include/kvcache/c/*.h)
add_test(NAME "C headers stand alone"
         COMMAND ${CMAKE_C_COMPILER} -std=c11 -pedantic-errors -Wall -Werror -fsyntax-only
                 -I${PROJECT_SOURCE_DIR}/kvcache/include ${c_headers})
