sapwood_library(grammar sapwood_base xgrammar ${SAPWOOD_PCRE2})
