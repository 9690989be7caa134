# What the readers of people's files share. The library and the command each link their own copy.
kvcache_add_module(kvcache_input SOURCES src/file_kind.cc src/json.cc src/text.cc)
target_link_libraries(kvcache_input PUBLIC nlohmann_json::nlohmann_json)
