add_executable(media_test address_test.cpp)
target_link_libraries(media_test PRIVATE sapwood_media GTest::gtest_main)
add_test(NAME media COMMAND media_test)

# Pillow and transformers judge what this prints.
add_executable(image_driver driver.cpp)
target_link_libraries(image_driver PRIVATE sapwood_media)
