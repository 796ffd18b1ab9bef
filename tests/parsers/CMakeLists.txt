sapwood_test(parsers sapwood_parsers)
