sapwood_test(base sapwood_base)
