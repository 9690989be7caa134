# scripts/fuzz links these, with clang. This gives them flags to be linted with.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${sources})
kvcache_configure(fuzz_targets)
set_target_properties(fuzz_targets PROPERTIES UNITY_BUILD OFF)
target_link_libraries(fuzz_targets PRIVATE kvcache_readers)
