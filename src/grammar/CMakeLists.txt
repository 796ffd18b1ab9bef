sapwood_library(grammar sapwood_base xgrammar)
