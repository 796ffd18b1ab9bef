file(GLOB sources CONFIGURE_DEPENDS *.cpp peer/*.cpp)  # store/ is a library of its own
add_library(sapwood_tiers STATIC ${sources})
target_link_libraries(sapwood_tiers PUBLIC sapwood_ops sapwood_checkpoint sapwood_store)
