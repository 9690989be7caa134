# Defines kvcache_libvalkey if the Valkey back end is to be built. libvalkey is compiled in and
# hidden: it must share our copy of OpenSSL, and the library must load where it is not installed.

set(KVCACHE_VALKEY AUTO CACHE STRING
    "Build the Valkey back end: ON, OFF, or AUTO for if libvalkey's sources are at hand")
set(KVCACHE_LIBVALKEY_DIR ${PROJECT_SOURCE_DIR}/build/libvalkey CACHE PATH "libvalkey's sources")

set(libvalkey ${KVCACHE_LIBVALKEY_DIR})
if(NOT KVCACHE_VALKEY OR (KVCACHE_VALKEY STREQUAL "AUTO" AND NOT EXISTS ${libvalkey}/src/cluster.c))
  message(STATUS "kvcache: building no Valkey back end")
  return()
endif()
if(NOT EXISTS ${libvalkey}/src/cluster.c)
  set(libvalkey ${PROJECT_BINARY_DIR}/libvalkey)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/get-libvalkey ${libvalkey}
                  RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "KVCACHE_VALKEY is on, but libvalkey could not be downloaded. "
                        "Set KVCACHE_LIBVALKEY_DIR to its sources.")
  endif()
endif()

# libssl is static wherever libcrypto is, and comes before it.
find_package(OpenSSL REQUIRED COMPONENTS SSL)
set(openssl OpenSSL::SSL)
if(EXISTS ${static_crypto})
  cmake_path(REPLACE_FILENAME static_crypto libssl.a OUTPUT_VARIABLE static_ssl)
  set(openssl ${static_ssl} ${static_crypto})
endif()
file(GLOB sources ${libvalkey}/src/*.c)
list(FILTER sources EXCLUDE REGEX "/rdma\\.c$")
add_library(kvcache_libvalkey STATIC ${sources})
set_target_properties(kvcache_libvalkey PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
target_include_directories(kvcache_libvalkey SYSTEM
  PUBLIC ${libvalkey}/include ${OPENSSL_INCLUDE_DIR}
  PRIVATE ${libvalkey}/include/valkey ${libvalkey}/src)
target_link_libraries(kvcache_libvalkey PUBLIC ${openssl})
