sapwood_library(template sapwood_base ${SAPWOOD_UTF8PROC})
