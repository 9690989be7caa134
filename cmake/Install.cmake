# The library, its headers, the command, a CMake package and a pkg-config file.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvcache)
install(TARGETS kvcache EXPORT kvcache INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY base/include/ quant/include/ allocator/include/ kvcache/include/ TYPE INCLUDE)
install(EXPORT kvcache NAMESPACE kvcache:: FILE kvcacheTargets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kvcacheConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/kvcacheConfig.cmake ${PROJECT_BINARY_DIR}/kvcacheConfigVersion.cmake
        DESTINATION ${package_dir})

# Paths are relative, so that an installed tree can move.
file(RELATIVE_PATH pc_to_includes ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/kvcache.pc.in kvcache.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kvcache.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(KVCACHE_BUILD_TOOLS)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(kvcache_command PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS kvcache_command)
endif()
