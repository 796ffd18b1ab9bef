# A draft's logits never reach a client, so tests/models/test_draft_logits.py reads them through this.
add_executable(draft_driver driver.cpp)
target_compile_options(draft_driver PRIVATE -O0)
target_link_libraries(draft_driver PRIVATE sapwood_cli)
