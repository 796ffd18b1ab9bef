sapwood_find_archive(SAPWOOD_YAML yaml-cpp)
sapwood_library(cli sapwood_server)
target_link_libraries(sapwood_cli PRIVATE ${SAPWOOD_YAML})

add_executable(sapwood main.cpp)
target_link_libraries(sapwood PRIVATE sapwood_cli)
