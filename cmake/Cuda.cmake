# Sets KVCACHE_HAS_CUDA, and the architectures unless the user has.

set(KVCACHE_HAS_CUDA OFF)
if(KVCACHE_CUDA)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
               HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(CMAKE_CUDA_COMPILER)
    set(KVCACHE_HAS_CUDA ON)
  elseif(NOT KVCACHE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "KVCACHE_CUDA is on, but nvcc was not found. Set CUDACXX to its path.")
  endif()
endif()

if(NOT KVCACHE_HAS_CUDA)
  message(STATUS "kvcache: building the CPU back end only")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # sm_80 code also runs on sm_86, and cards that are not listed compile the sm_90 PTX.
  set(architectures 80-real 89-real 90a-real 90-virtual)
  # Blackwell's E2M1 conversion needs a family's target, from CUDA 12.9, or else one card's own.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  if(known MATCHES "sm_121")
    list(APPEND architectures 100f-real 120f-real)  # These also serve sm_103 and sm_121.
  elseif(known MATCHES "sm_120")
    list(APPEND architectures 100a-real 120a-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures")
endif()
# Older CMakes build for a family's target, but refuse its name while they probe the compiler.
set(wanted "${CMAKE_CUDA_ARCHITECTURES}")
if(wanted MATCHES "[0-9]f")
  string(REGEX REPLACE "([0-9])f" "\\1" CMAKE_CUDA_ARCHITECTURES "${wanted}")
  enable_language(CUDA)
  set(CMAKE_CUDA_ARCHITECTURES "${wanted}")
else()
  enable_language(CUDA)
endif()
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake before 3.25.2 does not know that nvcc has it.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
if(CMAKE_CUDA_ARCHITECTURES STREQUAL "native" AND CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
  # These cards' fastest instructions need their "a" targets.
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^(90|1[0-9][0-9])-" "\\1a-")
endif()
find_package(CUDAToolkit 12.1 REQUIRED)  # 12.0 has no FP8 conversion for sm_89.
message(STATUS "kvcache: building for CUDA architectures ${CMAKE_CUDA_ARCHITECTURES}")
