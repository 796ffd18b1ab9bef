sapwood_test(format sapwood_format)
