# Each dependency is the parent project's, else the installed one, else a pinned download.

include(FetchContent)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(CMAKE_POLICY_DEFAULT_CMP0126 NEW)

macro(kvcache_require package version target repository tag)
  if(NOT TARGET ${target})
    find_package(${package} ${version} CONFIG QUIET)
  endif()
  if(NOT TARGET ${target})
    message(STATUS "kvcache: fetching ${package} ${tag}")
    FetchContent_Declare(${package}
      GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

# Defines kvcache_${name} for a library that is used as headers alone. KVCACHE_<NAME>_INCLUDE
# overrides the search, and any further arguments go to find_path.
function(kvcache_require_header name header repository revision folder)
  string(TOUPPER KVCACHE_${name}_INCLUDE found)
  find_path(${found} ${header} ${ARGN})
  if(NOT ${found})
    message(STATUS "kvcache: fetching ${name} ${revision}")
    FetchContent_Declare(${name} GIT_REPOSITORY https://${repository}.git
                         GIT_TAG ${revision} GIT_SUBMODULES "" SOURCE_SUBDIR not-built)
    FetchContent_MakeAvailable(${name})
    set(${found} ${${name}_SOURCE_DIR}/${folder})
  endif()
  add_library(kvcache_${name} INTERFACE)
  target_include_directories(kvcache_${name} SYSTEM INTERFACE ${${found}})
endfunction()

# Abseil is part of the C++ API, so a fetched one is installed with the library.
set(ABSL_PROPAGATE_CXX_STD ON)
set(ABSL_USE_SYSTEM_INCLUDES ON)
if(NOT KVCACHE_BUILD_PYTHON)
  set(ABSL_ENABLE_INSTALL ON)
endif()
kvcache_require(absl "" absl::statusor abseil/abseil-cpp 20240722.0)

set(SPDLOG_SYSTEM_INCLUDES ON)
kvcache_require(spdlog "" spdlog::spdlog_header_only gabime/spdlog v1.13.0)

# spdlog and its fmt are compiled in and hidden, so that a host's own copies are never touched.
get_target_property(spdlog_includes spdlog::spdlog_header_only INTERFACE_INCLUDE_DIRECTORIES)
get_target_property(spdlog_definitions spdlog::spdlog_header_only INTERFACE_COMPILE_DEFINITIONS)
add_library(kvcache_spdlog INTERFACE)
target_include_directories(kvcache_spdlog SYSTEM INTERFACE ${spdlog_includes})
if(spdlog_definitions MATCHES SPDLOG_FMT_EXTERNAL)
  target_compile_definitions(kvcache_spdlog INTERFACE SPDLOG_FMT_EXTERNAL FMT_HEADER_ONLY)
endif()

kvcache_require_header(rapidjson rapidjson/document.h github.com/Tencent/rapidjson
                       24b5e7a8b27f42fa16b96fc70aade9106cf7102f include)
kvcache_require_header(eigen Eigen/Core gitlab.com/libeigen/eigen 3.4.0 . PATH_SUFFIXES eigen3)
target_compile_definitions(kvcache_eigen INTERFACE EIGEN_MPL2_ONLY)
kvcache_require_header(xxhash xxhash.h github.com/Cyan4973/xxHash v0.8.2 .)
kvcache_require_header(msgpack msgpack.hpp github.com/msgpack/msgpack-c cpp-6.1.1 include)
target_compile_definitions(kvcache_msgpack INTERFACE MSGPACK_NO_BOOST)

# Only SHA-256 is taken from OpenSSL. From the static library it is hidden, and so never meets the
# host's own OpenSSL.
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
cmake_path(REPLACE_FILENAME OPENSSL_CRYPTO_LIBRARY libcrypto.a OUTPUT_VARIABLE static_crypto)
add_library(kvcache_sha256 INTERFACE)
if(EXISTS ${static_crypto})
  target_include_directories(kvcache_sha256 SYSTEM INTERFACE ${OPENSSL_INCLUDE_DIR})
  find_package(Threads REQUIRED)
  target_link_libraries(kvcache_sha256 INTERFACE ${static_crypto} Threads::Threads ${CMAKE_DL_LIBS})
else()
  target_link_libraries(kvcache_sha256 INTERFACE OpenSSL::Crypto)
endif()

if(KVCACHE_BUILD_TOOLS OR KVCACHE_BUILD_TESTS)
  set(JSON_SystemInclude ON)
  kvcache_require(nlohmann_json 3.9 nlohmann_json::nlohmann_json nlohmann/json v3.11.3)
  kvcache_require(CLI11 "" CLI11::CLI11 CLIUtils/CLI11 v2.4.2)
endif()

if(KVCACHE_BUILD_TESTS)
  kvcache_require(Catch2 3.3 Catch2::Catch2WithMain catchorg/Catch2 v3.5.4)
endif()
