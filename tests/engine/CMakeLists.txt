sapwood_test(engine sapwood_engine)
