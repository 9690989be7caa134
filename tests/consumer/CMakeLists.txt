# A user's project. VIA picks how it gets kvcache, and SOURCE is the checkout.
cmake_minimum_required(VERSION 3.24)
project(consumer C CXX)

if(VIA STREQUAL "find_package")
  find_package(kvcache REQUIRED)
elseif(VIA STREQUAL "add_subdirectory")
  add_subdirectory(${SOURCE} kvcache)
else()
  include(FetchContent)
  FetchContent_Declare(kvcache GIT_REPOSITORY ${SOURCE} GIT_TAG ${REVISION})
  FetchContent_MakeAvailable(kvcache)
endif()

if(NOT TARGET spdlog::spdlog)
  find_package(spdlog REQUIRED)
endif()
add_executable(host host.cc)
target_link_libraries(host PRIVATE kvcache::kvcache spdlog::spdlog)
# As an interpreter would, it offers its own spdlog to every library that it loads.
set_target_properties(host PROPERTIES ENABLE_EXPORTS ON)

add_executable(c_example ${SOURCE}/examples/c_example.c)
target_link_libraries(c_example PRIVATE kvcache::kvcache)
