# kvcache_add_example(FILE OUTPUT) builds an example, and tests that it prints OUTPUT.
function(kvcache_add_example source expected)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  kvcache_configure(${name})
  target_link_libraries(${name} PRIVATE kvcache::kvcache)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  add_test(NAME "example ${name}" COMMAND ${name})
  set_tests_properties("example ${name}" PROPERTIES PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

kvcache_add_example(quickstart.cc "^OK, cosine 1\n$")
kvcache_add_example(c_example.c "^8448 bytes a page, cosine 1.000\n$")
target_compile_options(c_example PRIVATE -pedantic-errors)
