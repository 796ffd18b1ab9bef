find_package(Boost 1.81 CONFIG REQUIRED)
sapwood_library(server sapwood_engine)
target_link_libraries(sapwood_server PRIVATE Boost::headers)
