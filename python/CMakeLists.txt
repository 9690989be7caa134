find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Distributions package a dlpack.h with no exchange API. DLPack's makers ship theirs in apache-tvm-ffi.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('tvm_ffi').submodule_search_locations)"
                OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
kvcache_require_header(dlpack dlpack/dlpack.h github.com/dmlc/dlpack v1.3 include
                       PATHS ${tvm_ffi}/include NO_DEFAULT_PATH)

nanobind_add_module(_core STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN kvcache
  src/allocator_arguments.cc
  src/arguments.cc
  src/arrays.cc
  src/attention.cc
  src/cache.cc
  src/calibration.cc
  src/call.cc
  src/events.cc
  src/fault_record.cc
  src/gil.cc
  src/indexer.cc
  src/layout.cc
  src/model.cc
  src/module.cc
  src/offload.cc
  src/operations.cc
  src/page_allocator.cc
  src/records.cc
  src/store_tier.cc
  src/stores.cc
  src/threaded.cc)
kvcache_configure(_core)
target_link_libraries(_core PRIVATE kvcache::kvcache kvcache_dlpack)

# Everything goes in one folder, and finds its libraries there. RPATH, unlike RUNPATH, also serves
# the libraries of those libraries.
foreach(target _core kvcache kvcache_command)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()
set_target_properties(kvcache_command PROPERTIES OUTPUT_NAME kvcache-command)
install(TARGETS _core kvcache kvcache_command
        LIBRARY DESTINATION kvcache COMPONENT python RUNTIME DESTINATION kvcache COMPONENT python)

# A shared Abseil goes along. Each library is copied once, under the name that the loader asks for:
# install(RUNTIME_DEPENDENCY_SET) would add symbolic links, which a wheel turns into second copies.
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES RESOLVED_DEPENDENCIES_VAR needed
       MODULES $<TARGET_FILE:_core> LIBRARIES $<TARGET_FILE:kvcache>
       EXECUTABLES $<TARGET_FILE:kvcache_command> PRE_INCLUDE_REGEXES absl PRE_EXCLUDE_REGEXES .*)
  foreach(library ${needed})
    cmake_path(GET library FILENAME name)
    file(COPY_FILE ${library} $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/kvcache/${name})
  endforeach()
]] COMPONENT python)
