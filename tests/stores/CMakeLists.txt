# The tests here are in Python, which starts the real stores. They reach the library through this.
add_executable(store_driver driver.cpp)
target_compile_options(store_driver PRIVATE -O0)
target_link_libraries(store_driver PRIVATE sapwood_store)
