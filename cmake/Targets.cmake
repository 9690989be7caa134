# The settings that every target of this project shares.

function(kvcache_configure target)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
    CUDA_STANDARD 20 C_STANDARD 11 C_EXTENSIONS OFF
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    CUDA_RUNTIME_LIBRARY Static)
  # Most of a file's compile time is its headers, so C++ files are compiled several at a time.
  if(KVCACHE_UNITY)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
  endif()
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

# Tests that a program ends with `status`, and that its output matches `expected`. CTest alone would
# ignore the status once it has a pattern.
function(kvcache_add_output_test name status expected)
  add_test(NAME "${name}" COMMAND sh -c "\"$@\"\necho \"[exit $?]\"" sh ${ARGN})
  set_tests_properties("${name}" PROPERTIES PASS_REGULAR_EXPRESSION "${expected}.*\\[exit ${status}]\n$")
endfunction()

# Kernels take their time in code generation, so their files are never batched.
function(kvcache_add_kernels target)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# A module: objects that go into the one shared library.
function(kvcache_add_module target)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;CUDA_SOURCES")
  add_library(${target} OBJECT ${ARG_SOURCES})
  if(KVCACHE_HAS_CUDA AND ARG_CUDA_SOURCES)
    kvcache_add_kernels(${target} ${ARG_CUDA_SOURCES})
  endif()
  target_include_directories(${target} PUBLIC include PRIVATE src)
  kvcache_configure(${target})
endfunction()

# Instantiates the row kernels of every format in KVCACHE_FORMATS for two locators, which `header`
# declares. It writes a file for every three formats: each nvcc run has a fixed cost of about one.
function(kvcache_add_row_kernels target header write_locator read_locator)
  if(NOT KVCACHE_HAS_CUDA)
    return()
  endif()
  set(list ${PROJECT_SOURCE_DIR}/quant/include/kvcache/quant/format.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${list})
  file(READ ${list} text)
  string(REGEX MATCHALL "X\\(k[A-Za-z0-9]+" formats "${text}")
  list(TRANSFORM formats REPLACE "X\\((.*)" "KVCACHE_ROW_KERNELS(\\1, ${write_locator}, ${read_locator})")
  list(LENGTH formats count)
  math(EXPR last "${count} - 1")
  foreach(first RANGE 0 ${last} 3)
    list(SUBLIST formats ${first} 3 some)
    list(JOIN some ";\n" lines)
    set(file ${CMAKE_CURRENT_BINARY_DIR}/instances/rows_${first}.cu)
    configure_file(${PROJECT_SOURCE_DIR}/cmake/instances.cu.in ${file} @ONLY)
    kvcache_add_kernels(${target} ${file})
  endforeach()
endfunction()

# Writes a file of tuned attend kernels for each codec in KVCACHE_TUNED_ATTENTION.
function(kvcache_add_attention_kernels target)
  if(NOT KVCACHE_HAS_CUDA)
    return()
  endif()
  set(list ${PROJECT_SOURCE_DIR}/kvcache/src/attention/kernels.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${list})
  file(READ ${list} text)
  string(REGEX MATCHALL " X\\([A-Za-z0-9]+" codecs "${text}")
  list(TRANSFORM codecs REPLACE " X\\(" "")
  foreach(codec ${codecs})
    set(file ${CMAKE_CURRENT_BINARY_DIR}/instances/attend_${codec}.cu)
    configure_file(${PROJECT_SOURCE_DIR}/cmake/attention_instance.cu.in ${file} @ONLY)
    kvcache_add_kernels(${target} ${file})
  endforeach()
endfunction()
