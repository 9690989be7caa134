# The settings that every target of this project shares.

function(kvcache_configure target)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
    CUDA_STANDARD 20 C_STANDARD 11 C_EXTENSIONS OFF
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    CUDA_RUNTIME_LIBRARY Static)
  target_compile_definitions(${target} PRIVATE KVCACHE_HAS_CUDA=$<BOOL:${KVCACHE_HAS_CUDA}>)
  # No contraction into FMAs: it would make the two back ends round differently.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xfatbin=-compress-all>")
  if(KVCACHE_WERROR)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:C,CXX>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
  endif()
  if(KVCACHE_SANITIZE)
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${KVCACHE_SANITIZE};-fno-sanitize-recover=all>")
    target_link_options(${target} PRIVATE -fsanitize=${KVCACHE_SANITIZE})
  endif()
endfunction()

# One of the three modules: objects that go into the one shared library.
function(kvcache_add_module target)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;CUDA_SOURCES")
  add_library(${target} OBJECT ${ARG_SOURCES})
  if(KVCACHE_HAS_CUDA)
    target_sources(${target} PRIVATE ${ARG_CUDA_SOURCES})
  endif()
  target_include_directories(${target} PUBLIC include PRIVATE src)
  target_link_libraries(${target} PUBLIC absl::status absl::statusor absl::strings absl::str_format)
  kvcache_configure(${target})
endfunction()
