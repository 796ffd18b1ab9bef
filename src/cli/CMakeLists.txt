sapwood_library(cli sapwood_server)

add_executable(sapwood main.cpp)
target_link_libraries(sapwood PRIVATE sapwood_cli)
