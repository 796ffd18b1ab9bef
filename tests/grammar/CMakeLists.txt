sapwood_test(grammar sapwood_grammar)
