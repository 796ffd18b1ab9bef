sapwood_library(tokenizer sapwood_base ${SAPWOOD_UTF8PROC})
