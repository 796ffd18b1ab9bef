sapwood_find_archive(SAPWOOD_HIREDIS hiredis)
sapwood_library(store sapwood_base ${SAPWOOD_HIREDIS} ${CMAKE_DL_LIBS})

# The binary carries the text of Mooncake's side process, so that it needs no file beside it.
file(READ mooncake_bridge.py bridge)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS mooncake_bridge.py)
file(CONFIGURE OUTPUT mooncake_bridge.cpp @ONLY CONTENT [[
namespace sapwood::store {
extern const char* const kMooncakeBridge = R"python(@bridge@)python";
}
]])
target_sources(sapwood_store PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/mooncake_bridge.cpp)
