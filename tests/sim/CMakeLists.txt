sapwood_test(sim sapwood_sched)
# The simulator's own work bounds how many seeds a run can try.
set_source_files_properties(fake_executor.cpp fake_model.cpp fake_tiers.cpp rig.cpp
                            PROPERTIES COMPILE_OPTIONS -O1)
