sapwood_test(tiers sapwood_engine)
