sapwood_library(tokenizer sapwood_base ${SAPWOOD_PCRE2} ${SAPWOOD_UTF8PROC})
